"""Additive attention's scores, whose backward pass recomputes a step's largest array, the tanh."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Keys = Float[Array, "*#rows items width"]
Query = Float[Array, "*rows width"]
Vector = Float[Array, " width"]
Scores = Float[Array, "*rows items"]


@jax.custom_vjp
def additive_scores(keys: Keys, query: Query, w: Vector) -> Scores:
    """wᵀ tanh(query + key). As a sum, and not a matrix product, it is one kernel on a GPU."""
    return _times(w, jnp.tanh(query[..., None, :] + keys)).sum(-1)


def _forward(keys: Keys, query: Query, w: Vector) -> tuple[Scores, tuple]:
    return additive_scores(keys, query, w), (keys, query, w)


def _backward(saved: tuple[Keys, Query, Vector], of_scores: Scores) -> tuple[Keys, Query, Vector]:
    keys, query, w = saved
    weight = of_scores[..., None]
    q = query[..., None, :]
    # The sign does not matter under a square. Spelt alike, the three tanh would be one array that
    # XLA writes to memory; spelt differently, each is computed inside its sum.
    of_keys = _sum_to(keys.shape, weight * (1 - jnp.tanh(-q - keys) ** 2))
    of_query = _sum_to(query.shape, (weight * (1 - jnp.tanh(-keys - q) ** 2)).sum(-2))
    of_w = (weight * jnp.tanh(q + keys)).sum(-2).reshape(-1, len(w)).sum(0)
    return _times(w, of_keys), _times(w, of_query), of_w


def _times(w: Vector, x: Float[Array, "*any width"]) -> Float[Array, "*any width"]:
    return x * jnp.broadcast_to(w, x.shape)


def _sum_to(shape: tuple[int, ...], gradient: Array) -> Array:
    """Sums over the axes along which an array of this shape was broadcast."""
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    shared = tuple(axis for axis, length in enumerate(gradient.shape) if length != padded[axis])
    return gradient.sum(shared).reshape(shape)


additive_scores.defvjp(_forward, _backward)
