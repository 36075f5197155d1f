"""Hierarchical CAVP (Zha et al., §3.2.2 and §3.3.1): a CAVP over sentences, and one over words."""

from typing import NamedTuple, Self

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from cavp_jax.models import cavp, fast, visual_policy
from cavp_jax.models.layers import LSTM, Linear, lstm_input_projection
from cavp_jax.models.protocol import Position, Regions, Weights, Words
from cavp_jax.models.seeds import Seed, dropout
from cavp_jax.models.visual_policy import Gates, History, Vector


class Memory(NamedTuple):
    sentence: visual_policy.Memory
    word: visual_policy.Memory


class Level(NamedTuple):
    """The state of either level."""

    cavp: cavp.State
    last: Vector  # The word-level language state at the latest real word.


class State(NamedTuple):
    level: Level
    topic: Float[Array, "images rows gates"]  # The topic's term of the language LSTM's gates.
    sentence: Int[Array, "images rows"]


class Inputs(NamedTuple):
    visual: Gates
    language: Float[Array, "*rows gates"]
    is_word: Bool[Array, "*rows"]


class HierarchicalCAVP(cavp.CAVPBase):
    """It has CAVP's fields, and:

    Attributes:
        word_context: What the word-level context head attends over. `words`: this sentence's visual
            outputs, starting with the sentence's own. `sentences`: the earlier sentences', which
            is Eq. 17 to the letter.
    """

    hidden: int = 512
    embedding: int = 512
    attention: int = 512
    word_context: str = "words"

    writes_paragraphs = True
    added_inputs = ("topic_share", "word_share")

    @property
    def context_is_over_words(self) -> bool:
        return self.word_context == "words"

    @nn.nowrap
    def validated(self) -> Self:
        if self.word_context not in ("words", "sentences"):
            raise ValueError("word_context must be one of words, sentences")
        return super().validated()

    def setup(self) -> None:
        super().setup()
        self.sentence_policy = self.make_policy()
        self.sentence_lstm = LSTM(self.hidden)
        self.topic = Linear(self.hidden, per_row=True)
        self.stop = Linear(2, per_row=True)
        self.topic_share = lstm_input_projection(self.hidden)
        self.word_share = lstm_input_projection(self.hidden)

    def encode(self, regions: Regions, seed: Seed | None) -> Memory:
        image = self.image(regions, seed)
        return Memory(self.sentence_policy.encode(image), self.policy.encode(image))

    def initial_paragraph(self, memory: Memory, shape: tuple[int, ...], sentences: int) -> Level:
        history = self.sentence_policy.empty_history(shape, sentences)
        state = cavp.first_state(self.policy, history, memory.sentence.image.pooled[:, None])
        return Level(state, state.language.h)

    def open_sentence(
        self, memory: Memory, paragraph: Level, index: Position, steps: int
    ) -> tuple[Level, State, Float[Array, "images rows 2"], Weights]:
        policy = self.sentence_policy
        before = paragraph.cavp
        last_sentence = policy.embed(memory.sentence, paragraph.last)  # In place of a word.
        visual = policy.observe(before.visual, before.language.h, last_sentence)
        history = policy.append(before.history, before.v, index)
        v, weights, history = policy(memory.sentence, visual, history, index)  # Eq. 16
        language = self.sentence_lstm(before.language, v)
        after = Level(cavp.State(visual, language, history, v), paragraph.last)

        if self.context_is_over_words:
            context = self.policy.empty_history(v.shape[:2], steps)
        elif history.keys is None:
            context = history
        else:
            keys = self.policy.context_head.key(history.values.entries)
            context = History(history.values, fast.AppendOnlyHistory(fast.to_compute_dtype(keys)))
        words = State(
            level=Level(cavp.first_state(self.policy, context, v), jnp.zeros_like(v)),
            topic=self.topic_share(self.topic(language.h)),
            sentence=jnp.full(v.shape[:2], index),
        )
        return after, words, self.stop(language.h), weights

    def close_sentence(self, paragraph: Level, state: State) -> Level:
        return Level(paragraph.cavp, state.level.last)

    def embed(self, memory: Memory, words: Words, seed: Seed | None) -> Inputs:
        x = self.words(words, seed)
        return Inputs(
            self.policy.embed(memory.word, x), fast.to_compute_dtype(self.word_share(x)), words != 0
        )

    def recur(
        self, memory: Memory, state: State, inputs: Inputs, position: Position, seed: Seed | None
    ) -> tuple[State, Array, Weights]:
        (visual, language, history, v), last = state.level
        visual = self.policy.observe(visual, language.h, inputs.visual)
        if self.context_is_over_words:
            history = self.policy.append(history, v, position)
            newest = position
        else:
            newest = state.sentence[0, 0]
        v, weights, history = self.policy(memory.word, visual, history, newest)  # Eq. 17
        language = self.language(
            language, v, visual["single"].h, gates=state.topic + inputs.language
        )
        last = jnp.where((inputs.is_word | (position == 0))[..., None], language.h, last)
        state = state._replace(level=Level(cavp.State(visual, language, history, v), last))
        return state, dropout(language.h, self.dropout, seed, "output"), weights
