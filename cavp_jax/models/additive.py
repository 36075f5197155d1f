"""Additive attention's scores, whose backward pass recomputes a step's largest array, the tanh."""

import jax
import jax.numpy as jnp
from jax import lax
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
    weight, q = of_scores[..., None], query[..., None, :]

    def sums(for_keys: Array, for_query: Array, of_w: Vector) -> tuple[Keys, Query, Vector]:
        of_keys = _sum_to(keys.shape, weight * (1 - for_keys**2))
        of_query = _sum_to(query.shape, (weight * (1 - for_query**2)).sum(-2))
        return _times(w, of_keys), _times(w, of_query), of_w

    def with_one_tanh() -> tuple[Keys, Query, Vector]:
        tanh = jnp.tanh(q + keys)
        return sums(tanh, tanh, jnp.tensordot(of_scores, tanh, of_scores.ndim))

    def with_a_tanh_in_each_sum() -> tuple[Keys, Query, Vector]:
        """Spelt alike, they would be one array in memory. Under a square, the sign is nothing."""
        of_w = (weight * jnp.tanh(q + keys)).sum(-2).reshape(-1, len(w)).sum(0)
        return sums(jnp.tanh(-q - keys), jnp.tanh(-keys - q), of_w)

    # A CPU is short of arithmetic, and an accelerator of bandwidth.
    return lax.platform_dependent(cpu=with_one_tanh, default=with_a_tanh_in_each_sum)


def _times(w: Vector, x: Float[Array, "*any width"]) -> Float[Array, "*any width"]:
    return x * jnp.broadcast_to(w, x.shape)


def _sum_to(shape: tuple[int, ...], gradient: Array) -> Array:
    """Sums over the axes along which an array of this shape was broadcast."""
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    shared = tuple(axis for axis, length in enumerate(gradient.shape) if length != padded[axis])
    return gradient.sum(shared).reshape(shape)


additive_scores.defvjp(_forward, _backward)
