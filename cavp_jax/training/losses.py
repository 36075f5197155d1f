"""The losses, as sums over tokens. The step divides by the whole batch's number of tokens."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Scalar = Float[Array, ""]


def _at(values: Float[Array, "*tokens vocab_size"], index: Int[Array, "*tokens"]) -> Array:
    # A comparison, because a gather's gradient would be a scatter into a vocabulary-wide array.
    chosen = jax.lax.broadcasted_iota(index.dtype, values.shape, index.ndim) == index[..., None]
    return jnp.where(chosen, values, 0).sum(-1)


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
    """CAVP's Eq. 21. Label smoothing spreads its mass evenly over the wrong classes."""
    logits, targets, mask = _in_one_column(logits, targets, mask)
    expected = right = _at(logits, targets)
    if smoothing:
        wrong = (logits.sum(-1) - right) / (logits.shape[-1] - 1)
        expected = (1 - smoothing) * right + smoothing * wrong
    return jnp.where(mask, jax.nn.logsumexp(logits, axis=-1) - expected, 0).sum()


def policy_gradient(
    logits: Float[Array, "*tokens vocab_size"],
    samples: Int[Array, "*tokens"],
    mask: Bool[Array, "*tokens"],
    advantage: Float[Array, "*#tokens"],
) -> Scalar:
    """−Σ A log π(y), whose gradient is CAVP's Eq. 23, and CAAG's Eqs. 11 and 12."""
    logits, samples, mask, advantage = _in_one_column(logits, samples, mask, advantage)
    log_probs = _at(logits, samples) - jax.nn.logsumexp(logits, axis=-1)
    return -jnp.where(mask, advantage * log_probs, 0).sum()


def cloning(
    weights: Float[Array, "*tokens 3"], expert: Int[Array, "*tokens"], mask: Bool[Array, "*tokens"]
) -> Scalar:
    """§3.4.2: KL(expert ‖ the output head's weights), for a one-hot expert."""
    return -jnp.where(mask, jnp.log(jnp.maximum(_at(weights, expert), 1e-30)), 0).sum()


def stop_targets(live: Bool[Array, "sentences *rows"]) -> Int[Array, "sentences *rows"]:
    """Eq. 24's classes: 1 for a paragraph's last sentence, 0 for the others."""
    follows = jnp.concatenate([live[1:], jnp.zeros_like(live[:1])])
    return (~follows).astype(jnp.int32)
