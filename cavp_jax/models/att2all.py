"""Att2all as ImageCaptioning.pytorch has it (`att2all2`), which is not quite Rennie et al.'s."""

from typing import NamedTuple, Self

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from cavp_jax.models import fast
from cavp_jax.models.attention import Attention
from cavp_jax.models.inputs import Image, ImageEncoder, WordEmbedding
from cavp_jax.models.layers import Linear, LSTMState
from cavp_jax.models.protocol import Model, Position, Regions, Weights, Words, require
from cavp_jax.models.seeds import Seed, dropout


class Memory(NamedTuple):
    image: Image
    keys: Float[Array, "images 1 regions attention"]


class Att2all(Model):
    """One maxout LSTM, whose every gate sees the attended region."""

    hidden: int = 512
    embedding: int = 512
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
        self.image = ImageEncoder(
            self.hidden, self.dropout, self.boxes, self.batch_norm, project_mean=False
        )
        self.single = self.make_head("single")
        self.from_word = Linear(5 * self.hidden, per_row=True)
        self.from_state = Linear(5 * self.hidden, per_row=True)
        self.from_region = Linear(5 * self.hidden, per_row=True)
        self.classifier = Linear(self.classes, per_row=True)

    def encode(self, regions: Regions, seed: Seed | None) -> Memory:
        image = self.image(regions, seed)
        return Memory(
            image.to_compute_dtype(), fast.to_compute_dtype(self.single.key(image.regions))[:, None]
        )

    def initial_state(self, memory: Memory, shape: tuple[int, ...], steps: int) -> LSTMState:
        return LSTMState.zeros(*shape, self.hidden)

    def embed(self, memory: Memory, words: Words, seed: Seed | None) -> Array:
        return fast.to_compute_dtype(self.from_word(self.words(words, seed)))

    def recur(
        self, memory: Memory, state: LSTMState, inputs: Array, position: Position, seed: Seed | None
    ) -> tuple[LSTMState, Array, Weights]:
        weights = self.single.over_regions(
            self.single.query(state.h), memory.keys, memory.image.mask
        )
        attended = fast.blend_regions(weights, memory.image.regions)
        z = inputs + self.from_state(state.h) + self.from_region(attended)
        i, f, o, u1, u2 = jnp.split(z, 5, axis=-1)
        c = nn.sigmoid(f) * state.c + nn.sigmoid(i) * jnp.maximum(u1, u2)
        h = fast.to_compute_dtype(nn.sigmoid(o) * jnp.tanh(c))
        return LSTMState(h, c), dropout(h, self.dropout, seed, "output"), {"single": weights}

    def logits(self, output: Float[Array, "*rows hidden"]) -> Float[Array, "*rows vocab_size"]:
        return self.classifier(output)
