"""The losses, as sums over tokens. The step divides by the whole batch's number of tokens."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Scalar = Float[Array, ""]
Logits = Float[Array, "tokens vocab_size"]
Words = Int[Array, " tokens"]


def _at(values: Float[Array, "*tokens classes"], index: Int[Array, "*tokens"]) -> Array:
    return jnp.take_along_axis(values, index[..., None], axis=-1)[..., 0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_probability(smoothing: float, logits: Logits, words: Words) -> Float[Array, " tokens"]:
    """Returns log p(word). Label smoothing spreads its mass evenly over the wrong words."""
    expected = right = _at(logits, words)
    if smoothing:
        wrong = (logits.sum(-1) - right) / (logits.shape[-1] - 1)
        expected = (1 - smoothing) * right + smoothing * wrong
    return expected - jax.nn.logsumexp(logits, axis=-1)


@_log_probability.defjvp
def _target_minus_softmax(smoothing: float, given: tuple, changes: tuple) -> tuple[Array, Array]:
    """Gives the derivative as one expression. JAX's own stores three arrays of the logits' size."""
    logits, words = given
    is_right = jax.nn.one_hot(words, logits.shape[-1], dtype=bool)
    target = jnp.where(is_right, 1 - smoothing, smoothing / (logits.shape[-1] - 1))
    softmax = jnp.exp(logits - jax.nn.logsumexp(logits, axis=-1)[:, None])
    return _log_probability(smoothing, logits, words), ((target - softmax) * changes[0]).sum(-1)


def _in_one_column(logits: Float[Array, "*tokens vocab_size"], *others: Array) -> list[Array]:
    """Flattens the axes of tokens. With three, XLA would transpose the logits' gradient."""
    flat = (jnp.broadcast_to(other, logits.shape[:-1]).ravel() for other in others)
    return [logits.reshape(-1, logits.shape[-1]), *flat]


def cross_entropy(
    logits: Float[Array, "*tokens vocab_size"],
    targets: Int[Array, "*tokens"],
    mask: Bool[Array, "*tokens"],
    smoothing: float = 0.0,
) -> Scalar:
    """CAVP's Eq. 21."""
    logits, targets, mask = _in_one_column(logits, targets, mask)
    return -jnp.where(mask, _log_probability(smoothing, logits, targets), 0).sum()


def policy_gradient(
    logits: Float[Array, "*tokens vocab_size"],
    samples: Int[Array, "*tokens"],
    mask: Bool[Array, "*tokens"],
    advantage: Float[Array, "*#tokens"],
) -> Scalar:
    """−Σ A log π(y), whose gradient is CAVP's Eq. 23, and CAAG's Eqs. 11 and 12."""
    logits, samples, mask, advantage = _in_one_column(logits, samples, mask, advantage)
    return -jnp.where(mask, advantage * _log_probability(0.0, logits, samples), 0).sum()


def cloning(
    weights: Float[Array, "*tokens 3"], expert: Int[Array, "*tokens"], mask: Bool[Array, "*tokens"]
) -> Scalar:
    """§3.4.2: KL(expert ‖ the output head's weights), for a one-hot expert."""
    return -jnp.where(mask, jnp.log(jnp.maximum(_at(weights, expert), 1e-30)), 0).sum()


def stop_targets(live: Bool[Array, "sentences *rows"]) -> Int[Array, "sentences *rows"]:
    """Eq. 24's classes: 1 for a paragraph's last sentence, 0 for the others."""
    follows = jnp.concatenate([live[1:], jnp.zeros_like(live[:1])])
    return (~follows).astype(jnp.int32)
