"""The loop over a paragraph's sentences. Inside it run the decoders of single sentences."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from cavp_jax.decoding.sentence import (
    Captions,
    DecoderOutputs,
    SentenceResult,
    Start,
    read_sentence,
)
from cavp_jax.models.bound import Bound
from cavp_jax.models.protocol import Memory, Position, State
from cavp_jax.models.seeds import Seed, maybe_fold

# Writes a sentence from its start, its index and the words of the sentences before it.
Writer = Callable[[Start, Position, Int[Array, "images rows length"] | None], SentenceResult]


class _Progress(NamedTuple):
    """Where the paragraphs stand before a sentence."""

    sentence: Position
    paragraph: State
    live: Bool[Array, "images rows"]  # Those that go on.
    written: Captions
    score: Float[Array, "images rows"]


@dataclasses.dataclass(frozen=True)
class ParagraphLoop:
    """Opens each sentence, has `write` write it, and stops when the stop head says so (§3.3.1).

    Attributes:
        sentences: The most that a paragraph has.
        steps: The most tokens that a sentence has.
        seed: One for each row. It drives dropout.
        given_live: Which sentences there are, in place of the stop head's choice.
        after: Paragraphs whose earlier sentences each sentence follows, in place of those that
            were written, as Eq. 26 needs.
    """

    model: Bound
    memory: Memory
    write: Writer
    sentences: int
    steps: int
    seed: Seed | None
    given_live: Bool[Array, "images rows sentences"] | None = None
    after: Captions | None = None

    def decode(
        self, live: Bool[Array, "images rows"]
    ) -> tuple[Captions, Float[Array, "images rows"]]:
        """Returns the paragraphs and their scores, as soon as all have ended."""

        def unfinished(now: _Progress) -> Bool[Array, ""]:
            return (now.sentence < self.sentences) & now.live.any()

        last = lax.while_loop(unfinished, lambda now: self._advance(now)[0], self._first(live))
        return last.written, last.score

    def unroll(self, live: Bool[Array, "images rows"]) -> tuple[Captions, DecoderOutputs]:
        """Returns the paragraphs and the model's outputs, which can be differentiated."""
        last, outputs = lax.scan(
            lambda now, _: self._advance(now), self._first(live), length=self.sentences
        )
        assert outputs is not None
        return last.written, outputs

    def _first(self, live: Bool[Array, "images rows"]) -> _Progress:
        nothing = Captions(
            tokens=jnp.zeros((*live.shape, self.sentences, self.steps), jnp.int32),
            live=jnp.zeros((*live.shape, self.sentences), bool),
        )
        paragraph = self.model.initial_paragraph(self.memory, live.shape, self.sentences)
        return _Progress(jnp.int32(0), paragraph, live, nothing, jnp.zeros(live.shape))

    def _advance(self, now: _Progress) -> tuple[_Progress, DecoderOutputs | None]:
        model = self.model
        index = now.sentence
        live = now.live if self.given_live is None else self.given_live[:, :, index]
        # A sentence's state must have room for the sentences of `after` too.
        slots = max(self.steps, self.after.tokens.shape[-1] if self.after else 0)
        opened = model.with_row_mask(live).open_sentence(self.memory, now.paragraph, index, slots)
        paragraph, first_state, stop, sentence_weights = opened

        start = Start(self.memory, first_state, live, maybe_fold(self.seed, index))
        tokens, score, last_state, outputs = self.write(
            start, index, _with_ends(now.written.tokens)
        )
        if self.after:
            last_state = read_sentence(model, start, self.after.tokens[:, :, index]).state
        paragraph = model.close_sentence(paragraph, last_state)

        written = Captions(
            now.written.tokens.at[:, :, index].set(tokens),
            now.written.live.at[:, :, index].set(live),
        )
        if self.given_live is None:
            live &= stop[..., 0] >= stop[..., 1]
        if outputs:
            outputs = outputs._replace(stop=stop, sentence_weights=sentence_weights)
        return _Progress(index + 1, paragraph, live, written, now.score + score), outputs


def _with_ends(
    tokens: Int[Array, "images rows sentences steps"],
) -> Int[Array, "images rows length"]:
    """Joins the sentences with a zero after each, so that no trigram spans two."""
    return jnp.pad(tokens, ((0, 0), (0, 0), (0, 0), (0, 1))).reshape(*tokens.shape[:2], -1)
