"""AoANet (Huang et al., Attention on Attention for Image Captioning)."""

from typing import NamedTuple, Self

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from cavp_jax.models import fast
from cavp_jax.models.attention import Attention, multi_head
from cavp_jax.models.inputs import ImageEncoder, WordEmbedding
from cavp_jax.models.layers import (
    LSTM,
    Linear,
    LSTMState,
    lstm_input_projection,
    masked_mean,
)
from cavp_jax.models.protocol import Model, Position, Regions, Weights, Words, require
from cavp_jax.models.seeds import Seed, dropout, maybe_fold, split_seed

ATTENTION_DROPOUT = RESIDUAL_DROPOUT = 0.1


class Norm(nn.Module):
    """AoANet's LayerNorm: the unbiased deviation, with epsilon outside the root."""

    @nn.compact
    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        # A constant row, such as the first step can give, has no gradient at sqrt(0).
        deviation = jnp.sqrt(jnp.maximum(x.var(-1, ddof=1, keepdims=True), 1e-24))
        y = (x - x.mean(-1, keepdims=True)) / (deviation + 1e-6)
        return y * jnp.broadcast_to(scale, x.shape) + jnp.broadcast_to(bias, x.shape)


class Refiner(nn.Module):
    """Self-attention over the regions, gated by attention on attention."""

    heads: int
    dropout: float

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "images regions d"],
        mask: Bool[Array, "images regions"],
        seed: Seed | None,
    ) -> Float[Array, "images regions d"]:
        width = x.shape[-1]
        seed = split_seed(seed, x.shape[1])
        n = Norm(name="norm")(x)
        q, k, v = (Linear(width, name=name)(n) for name in ("query", "key", "value"))
        m, _ = multi_head(q, k, v, mask[:, None], self.heads, ATTENTION_DROPOUT, seed)
        joined = dropout(jnp.concatenate([m, n], axis=-1), self.dropout, seed, "gate")
        gated = nn.glu(Linear(2 * width, name="gate")(joined))
        return x + dropout(gated, RESIDUAL_DROPOUT, seed, "residual")


class Memory(NamedTuple):
    keys: Float[Array, "images regions hidden"]
    values: Float[Array, "images regions hidden"]
    mask: Bool[Array, "images 1 regions"]
    mean: Float[Array, "images 1 hidden"]


class State(NamedTuple):
    lstm: LSTMState
    context: Float[Array, "images rows hidden"]


class AoANet(Model):
    hidden: int = 1024
    embedding: int = 1024
    attention_heads: int = 8
    layers: int = 6
    dropout: float = 0.5
    refiner_dropout: float = 0.3
    boxes: bool = False
    batch_norm: bool = False

    @property
    def reads_boxes(self) -> bool:
        return self.boxes

    @nn.nowrap
    def validated(self) -> Self:
        require(self, "hidden embedding attention_heads", fractions="dropout refiner_dropout")
        if self.hidden % self.attention_heads:
            raise ValueError("hidden must be a multiple of attention_heads")
        if self.layers < 0:
            raise ValueError("layers must be 0 or more")
        return self

    @property
    def attention(self) -> int:
        """The width of each of the `attention_heads`."""
        return self.hidden // self.attention_heads

    @nn.nowrap
    def make_head(self, name: str) -> Attention | None:
        """Builds the attention over the regions, `single`. None is the scaled dot product."""
        return None

    def setup(self) -> None:
        self.words = WordEmbedding(self.classes, self.embedding, self.dropout)
        self.image = ImageEncoder(
            self.hidden, self.dropout, self.boxes, self.batch_norm, project_mean=False
        )
        self.refiner = [
            Refiner(self.attention_heads, self.refiner_dropout) for _ in range(self.layers)
        ]
        self.refined_norm, self.query_norm = Norm(), Norm()
        self.values_and_keys = Linear(2 * self.hidden)
        self.query = Linear(self.hidden, per_row=True)
        self.single = self.make_head("single")
        self.lstm = LSTM(self.hidden)
        self.word_share = lstm_input_projection(self.hidden)
        self.gate = Linear(2 * self.hidden, per_row=True)
        self.classifier = Linear(self.classes, per_row=True)

    def encode(self, regions: Regions, seed: Seed | None) -> Memory:
        x, mask, _ = self.image(regions, seed)
        for index, layer in enumerate(self.refiner):
            x = layer(x, mask, maybe_fold(seed, f"refiner {index}"))
        x = self.refined_norm(x)
        values, keys = jnp.split(fast.to_compute_dtype(self.values_and_keys(x)), 2, axis=-1)
        return Memory(keys, values, mask[:, None], masked_mean(x, mask)[:, None])

    def initial_state(self, memory: Memory, shape: tuple[int, ...], steps: int) -> State:
        return State(LSTMState.zeros(*shape, self.hidden), jnp.zeros((*shape, self.hidden)))

    def embed(self, memory: Memory, words: Words, seed: Seed | None) -> Array:
        return fast.to_compute_dtype(self.word_share(self.words(words, seed)))

    def recur(
        self, memory: Memory, state: State, inputs: Array, position: Position, seed: Seed | None
    ) -> tuple[State, Array, Weights]:
        previous = memory.mean + dropout(state.context, self.dropout, seed, "context")
        lstm = self.lstm(state.lstm, previous, gates=inputs)
        query = self.query(self.query_norm(lstm.h.astype(jnp.float32)))
        m, weights = multi_head(
            query,
            memory.keys,
            memory.values,
            memory.mask,
            self.attention_heads,
            ATTENTION_DROPOUT,
            seed,
            self.single,
        )
        context = nn.glu(self.gate(m, lstm.h))
        output = dropout(context, self.dropout, seed, "output")
        return State(lstm, context), output, {"single": weights}

    def logits(self, output: Float[Array, "*rows hidden"]) -> Float[Array, "*rows vocab_size"]:
        return self.classifier(output)
