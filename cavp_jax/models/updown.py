"""Up-Down (Anderson et al., 2018): CAVP with the single head alone."""

from typing import NamedTuple, Self

import flax.linen as nn
from jaxtyping import Array, Float

from cavp_jax.models import fast
from cavp_jax.models.attention import Attention
from cavp_jax.models.inputs import Image, ImageEncoder, WordEmbedding
from cavp_jax.models.layers import LSTM, Linear, LSTMState, add_gates, lstm_input_projection
from cavp_jax.models.protocol import Model, Position, Regions, Weights, Words, require
from cavp_jax.models.seeds import Seed, dropout


class Memory(NamedTuple):
    image: Image
    keys: Float[Array, "images 1 regions attention"]
    gates: Float[Array, "images 1 gates"]  # g's term of the visual LSTM's gates.


class State(NamedTuple):
    visual: LSTMState
    language: LSTMState


class UpDown(Model):
    hidden: int = 1000
    embedding: int = 1000
    attention: int = 512
    dropout: float = 0.5
    boxes: bool = False
    batch_norm: bool = False

    @property
    def reads_boxes(self) -> bool:
        return self.boxes

    @nn.nowrap
    def validated(self) -> Self:
        require(self, positive="hidden embedding attention", fractions="dropout")
        return self

    @nn.nowrap
    def make_head(self, name: str) -> Attention:
        """Builds the only head, which is named `single`. Subclasses may differ."""
        return Attention(self.attention)

    def setup(self) -> None:
        self.words = WordEmbedding(self.classes, self.embedding, self.dropout)
        self.image = ImageEncoder(self.hidden, self.dropout, self.boxes, self.batch_norm)
        self.visual = LSTM(self.hidden)
        self.language = LSTM(self.hidden)
        self.pooled_share = lstm_input_projection(self.hidden)
        self.word_share = lstm_input_projection(self.hidden)
        self.single = self.make_head("single")
        self.classifier = Linear(self.classes, per_row=True)

    def encode(self, regions: Regions, seed: Seed | None) -> Memory:
        image = self.image(regions, seed)
        keys = fast.to_compute_dtype(self.single.key(image.regions))
        return Memory(
            image.to_compute_dtype(), keys[:, None], self.pooled_share(image.pooled)[:, None]
        )

    def initial_state(self, memory: Memory, shape: tuple[int, ...], steps: int) -> State:
        zeros = LSTMState.zeros(*shape, self.hidden)
        return State(zeros, zeros)

    def embed(self, memory: Memory, words: Words, seed: Seed | None) -> Array:
        return add_gates(self.word_share(self.words(words, seed)), memory.gates)

    def recur(
        self, memory: Memory, state: State, inputs: Array, position: Position, seed: Seed | None
    ) -> tuple[State, Array, Weights]:
        visual = self.visual(state.visual, state.language.h, gates=inputs)
        weights = self.single.over_regions(
            self.single.query(visual.h), memory.keys, memory.image.mask
        )
        attended = fast.blend_regions(weights, memory.image.regions)
        language = self.language(state.language, attended, visual.h)
        output = dropout(language.h, self.dropout, seed, "output")
        return State(visual, language), output, {"single": weights}

    def logits(self, output: Float[Array, "*rows hidden"]) -> Float[Array, "*rows vocab_size"]:
        return self.classifier(output)
