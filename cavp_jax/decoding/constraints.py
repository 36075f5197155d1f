"""Words that a decoder may not choose."""

import dataclasses
from typing import dataclass_transform

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from cavp_jax.decoding.sentence import Tokens
from cavp_jax.models.protocol import Position


@dataclass_transform(frozen_default=True)
@dataclasses.dataclass(frozen=True)
class Constraint:
    """A rule of one's own for `config.decode.constraints`. Its fields join `config.decode`.

    Attributes:
        vocabulary: The word of each class. Class 0 ends a caption.
    """

    vocabulary: tuple[str, ...]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)

    def forbidden(
        self, tokens: Tokens, position: Position
    ) -> Bool[Array, "#images #rows vocab_size"]:
        """The classes that may not stand at `position`. `tokens` is zero from there on."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Constraints:
    """Forbidden words score −∞. The others keep their scores: nothing is renormalised.

    Attributes:
        banned: Classes that never appear.
        bad_endings: Classes that may not be a caption's last word.
        block_trigrams: No three words in a row appear twice.
        others: The user's rules.
        min_words: No sentence ends before it has this many.
    """

    banned: tuple[int, ...] = ()
    bad_endings: tuple[int, ...] = ()
    block_trigrams: bool = False
    others: tuple[Constraint, ...] = ()
    min_words: int = 0

    def __call__(
        self,
        scores: Float[Array, "images rows vocab_size"],
        tokens: Tokens,
        position: Position,
        earlier: Int[Array, "images #rows length"] | None = None,
    ) -> Float[Array, "images rows vocab_size"]:
        """`tokens` is the sentence so far; `earlier` holds a paragraph's previous sentences."""
        words = jnp.arange(scores.shape[-1])[None, None]

        def before(offset: int) -> Int[Array, "images rows 1"]:
            return jnp.where(position >= offset, tokens[..., position - offset], 0)[..., None]

        if self.banned:
            scores = jnp.where(jnp.isin(words, jnp.array(self.banned)), -jnp.inf, scores)
        if self.min_words:
            scores = jnp.where((words == 0) & (position < self.min_words), -jnp.inf, scores)
        if self.bad_endings:
            bad = jnp.array(self.bad_endings)
            ends_badly = (words == 0) & jnp.isin(before(1), bad)
            cut_off_badly = (position == tokens.shape[-1] - 1) & jnp.isin(words, bad)
            scores = jnp.where(ends_badly | cut_off_badly, -jnp.inf, scores)
        if self.block_trigrams:
            parts = [jnp.zeros_like(tokens, shape=(*tokens.shape[:2], 2)), tokens]
            if earlier is not None:
                parts.insert(0, jnp.broadcast_to(earlier, tokens.shape[:2] + earlier.shape[2:]))
            text = jnp.concatenate(parts, axis=-1)
            first, second, third = text[..., :-2], text[..., 1:-1], text[..., 2:]
            repeats = (first == before(2)) & (second == before(1)) & (first != 0) & (third != 0)
            images, rows, _ = jnp.indices(third.shape, sparse=True)
            scores = scores.at[images, rows, third].min(jnp.where(repeats, -jnp.inf, jnp.inf))
        for rule in self.others:
            scores = jnp.where(rule.forbidden(tokens, position), -jnp.inf, scores)
        return scores
