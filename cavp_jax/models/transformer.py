"""A pre-norm Transformer captioner with a key-value cache."""

from typing import NamedTuple, Self

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from cavp_jax.models import fast
from cavp_jax.models.attention import Attention, multi_head
from cavp_jax.models.inputs import ImageEncoder, WordEmbedding
from cavp_jax.models.layers import Linear
from cavp_jax.models.protocol import Feed, Model, Position, Regions, Weights, Words, require
from cavp_jax.models.seeds import Seed, dropout, maybe_fold, split_seed

Vectors = Float[Array, "steps images rows hidden"]
Live = Bool[Array, "steps images rows"] | None  # Whose results matter; None for all.
Cache = Float[Array, "images rows slots 2*hidden"]  # Keys, then values.


class Memory(NamedTuple):
    regions: list[Float[Array, "images regions 2*hidden"]]  # Each layer's keys, then values.
    mask: Bool[Array, "images 1 regions"]


class FeedForward(nn.Module):
    rate: float

    @nn.compact
    def __call__(
        self, x: Float[Array, "*rows d"], seed: Seed | None, live: Live = None
    ) -> Float[Array, "*rows d"]:
        y = nn.LayerNorm(name="norm")(x)
        y = nn.gelu(Linear(4 * x.shape[-1], name="up")(y, live=live))
        y = Linear(x.shape[-1], name="down")(y, live=live)
        return x + dropout(y, self.rate, seed, "feed-forward")


class EncoderLayer(nn.Module):
    heads: int
    rate: float

    @nn.compact
    def __call__(
        self, x: Float[Array, "images regions d"], mask: Array, seed: Seed | None
    ) -> Array:
        qkv = Linear(3 * x.shape[-1], name="qkv")(nn.LayerNorm(name="norm")(x))
        q, k, v = jnp.split(qkv, 3, axis=-1)
        y = Linear(x.shape[-1], name="out")(multi_head(q, k, v, mask, self.heads)[0])
        return FeedForward(self.rate, name="mlp")(x + dropout(y, self.rate, seed, "self"), seed)


class DecoderLayer(nn.Module):
    heads: int
    rate: float
    single: Attention | None  # What `make_head` gave.

    @nn.compact
    def __call__(
        self,
        x: Vectors,
        cache: Cache,
        start: Position,
        image: tuple[Array, Array],
        seed: Seed | None,
        live: Live,
    ) -> tuple[Vectors, Cache, Float[Array, "steps images rows regions"]]:
        """Takes the steps from `start` on: one when decoding, all under teacher forcing."""
        steps, images, rows, width = x.shape

        qkv = Linear(3 * width, name="qkv")(nn.LayerNorm(name="self_norm")(x), live=live)
        q, kv = jnp.split(jnp.moveaxis(qkv, 0, 2), [width], axis=-1)
        cache = lax.dynamic_update_slice_in_dim(cache, fast.to_compute_dtype(kv), start, axis=2)
        causal = jnp.arange(cache.shape[2])[None] <= start + jnp.arange(steps)[:, None]
        y, _ = multi_head(q, cache[..., :width], cache[..., width:], causal, self.heads)
        y = Linear(width, name="self_out")(jnp.moveaxis(y, 2, 0), live=live)
        x += dropout(y, self.rate, seed, "self")

        q = Linear(width, name="query")(nn.LayerNorm(name="cross_norm")(x), live=live)
        q = jnp.moveaxis(q, 0, 1).reshape(images, steps * rows, width)
        kv, mask = image
        keys, values = kv[..., :width], kv[..., width:]
        y, weights = (
            jnp.moveaxis(result.reshape(images, steps, rows, -1), 1, 0)
            for result in multi_head(q, keys, values, mask, self.heads, replacement=self.single)
        )
        x += dropout(Linear(width, name="cross_out")(y, live=live), self.rate, seed, "cross")
        return FeedForward(self.rate, name="mlp")(x, seed, live), cache, weights


class Transformer(Model):
    hidden: int = 512
    attention_heads: int = 8
    encoder_layers: int = 6
    decoder_layers: int = 6
    dropout: float = 0.1
    feature_dropout: float = 0.5

    @nn.nowrap
    def validated(self) -> Self:
        require(self, positive="hidden attention_heads", fractions="dropout feature_dropout")
        if self.hidden % self.attention_heads or self.hidden % 2 or self.decoder_layers < 1:
            raise ValueError("hidden must be an even multiple of attention_heads, with a decoder")
        if self.encoder_layers < 0:
            raise ValueError("encoder_layers must be 0 or more")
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
        heads, rate = self.attention_heads, self.dropout
        self.words = WordEmbedding(self.classes, self.hidden, rate)
        self.image = ImageEncoder(self.hidden, self.feature_dropout, project_mean=False)
        self.encoder = [EncoderLayer(heads, rate) for _ in range(self.encoder_layers)]
        self.decoder = [
            DecoderLayer(heads, rate, self.make_head("single")) for _ in range(self.decoder_layers)
        ]
        self.keys_and_values = [Linear(2 * self.hidden) for _ in range(self.decoder_layers)]
        self.encoder_norm, self.decoder_norm = nn.LayerNorm(), nn.LayerNorm()
        self.classifier = Linear(self.classes, per_row=True)

    def encode(self, regions: Regions, seed: Seed | None) -> Memory:
        x, mask, _ = self.image(regions, seed)
        for index, layer in enumerate(self.encoder):
            x = layer(
                x, mask[:, None], split_seed(maybe_fold(seed, f"encoder {index}"), x.shape[1])
            )
        x = self.encoder_norm(x)
        return Memory(
            [fast.to_compute_dtype(project(x)) for project in self.keys_and_values], mask[:, None]
        )

    def initial_state(self, memory: Memory, shape: tuple[int, ...], steps: int) -> list[Cache]:
        return [
            fast.to_compute_dtype(jnp.zeros((*shape, steps, 2 * self.hidden)))
        ] * self.decoder_layers

    def _decode(
        self,
        memory: Memory,
        caches: list[Cache],
        words: Words,
        start: Position,
        seed: Seed | None,
        live: Live = None,
    ) -> tuple[list[Cache], Vectors, Array]:
        positions = (start + jnp.arange(len(words))).astype(jnp.float32)
        angles = jnp.outer(positions, 1e-4 ** jnp.linspace(0, 1, self.hidden // 2, endpoint=False))
        waves = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
        x = self.words(words, seed) + waves[:, None, None]
        updated = []
        for index, layer in enumerate(self.decoder):
            image = memory.regions[index], memory.mask
            layer_seed = maybe_fold(seed, f"decoder {index}")
            x, cache, weights = layer(x, caches[index], start, image, layer_seed, live)
            updated.append(cache)
        return updated, self.decoder_norm(x), weights

    def step(
        self,
        memory: Memory,
        state: list[Cache],
        words: Words,
        position: Position,
        seed: Seed | None,
    ) -> tuple[list[Cache], Array, Weights]:
        seed = None if seed is None else seed[None]
        state, x, weights = self._decode(memory, state, words[None], position, seed)
        return state, x[0], {"single": weights[0]}

    def unroll(
        self, memory: Memory, state: list[Cache], feed: Feed
    ) -> tuple[list[Cache], Vectors, Weights]:
        start = jnp.int32(0)
        state, x, weights = self._decode(memory, state, feed.words, start, feed.seed, feed.live)
        return state, x, {"single": weights}

    def logits(self, output: Float[Array, "*rows hidden"]) -> Float[Array, "*rows vocab_size"]:
        return self.classifier(output)
