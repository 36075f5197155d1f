"""What each phase minimises: the terms that `config.xe.losses` and `config.scst.losses` name.

A term takes a `Forward` and returns a sum over its tokens, perhaps with metrics to log. The step
adds the terms, and divides by the whole batch's number of tokens.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from cavp_jax import plugins
from cavp_jax.decoding.rollout import argmax
from cavp_jax.errors import UserError
from cavp_jax.models.forward import Forward
from cavp_jax.settings import Phase
from cavp_jax.training import losses
from cavp_jax.training.losses import Scalar

__all__ = ["supervised", "self_critical"]

Metrics = dict[str, tuple[Scalar, Scalar]]  # A sum and a count, which add up over devices.


def mean(values: Array, mask: Array) -> tuple[Scalar, Scalar]:
    """Returns the sum and the count of the masked values, which are logged as their mean."""
    return jnp.where(mask, values, 0).sum(dtype=jnp.float32), mask.sum(dtype=jnp.float32)


def supervised(
    forward: Forward,
    label_smoothing: float = 0.0,
    auxiliary_weight: float = 0.0,
    cloning_weight: float = 0.0,
    stop_weight: float = 5.0,
) -> tuple[Scalar, Metrics]:
    """Computes CAVP's Eq. 21, or Eq. 24 for paragraphs, plus whatever else has a weight."""
    logits, tokens, mask = forward.logits, forward.tokens, forward.mask
    total = losses.cross_entropy(logits["word"], tokens, mask, label_smoothing)
    metrics = {"word_loss": (total, mask.sum(dtype=jnp.float32))}
    if "auxiliary" in logits:
        auxiliary = losses.cross_entropy(logits["auxiliary"], tokens, mask, label_smoothing)
        total += auxiliary_weight * auxiliary
    if cloning_weight and forward.cloned is not None and forward.expert is not None:
        total += cloning_weight * losses.cloning(forward.cloned, forward.expert, mask)
    if forward.stop is not None:
        stop, accuracy = stop_loss(forward.stop, live=mask[:, 0])
        total += stop_weight * stop
        metrics |= accuracy
    return total, metrics


def self_critical(
    forward: Forward,
    auxiliary_weight: float = 1.0,
    auxiliary_advantage: bool = True,
    auxiliary_gains_only: bool = False,
) -> tuple[Scalar, Metrics]:
    """Computes CAVP's Eq. 23; for CAAG, its Eq. 13; for paragraphs, Eq. 25 or Eq. 26."""
    advantage = forward.advantage
    if advantage is None:
        raise UserError("self_critical needs samples. It belongs in config.scst.losses.")
    logits, tokens, mask = forward.logits, forward.tokens, forward.mask
    total = losses.policy_gradient(logits["word"], tokens, mask, advantage)
    if "auxiliary" in logits:
        weight = advantage if auxiliary_advantage else jnp.ones_like(advantage)
        if auxiliary_gains_only:
            # The head did not draw these words, so it could lower all their probabilities for ever.
            weight = jnp.maximum(weight, 0)
        total += auxiliary_weight * losses.policy_gradient(
            logits["auxiliary"], tokens, mask, weight
        )
    return total, {}


def stop_loss(
    stop: Float[Array, "sentences images rows 2"], live: Bool[Array, "sentences images rows"]
) -> tuple[Scalar, Metrics]:
    """Computes Eq. 24's term for the stop head, and logs that head's accuracy."""
    targets = losses.stop_targets(live)
    accuracy = mean(stop.argmax(-1) == targets, live)
    return losses.cross_entropy(stop, targets, live), {"stop_accuracy": accuracy}


def objective(phase: Phase, name: str) -> Callable[[Forward], tuple[Scalar, Metrics]]:
    """Builds the loss of the phase of that name. A term with no metrics is logged by its name."""
    if not phase.losses:
        raise UserError(f"config.{name}.losses must name a loss.")
    terms = {
        term: plugins.configured(plugins.load_function(term, f"{name}.losses", __name__), phase)
        for term in phase.losses
    }

    def total(forward: Forward) -> tuple[Scalar, Metrics]:
        logits = {head: scores.astype(jnp.float32) for head, scores in forward.logits.items()}
        forward = forward._replace(logits=logits)
        values = []
        metrics = Metrics()
        if "auxiliary" in logits:  # Near 1, it shows that the target leaks through LSTM₃'s state.
            right = argmax(logits["auxiliary"]) == forward.tokens
            metrics["auxiliary_accuracy"] = mean(right, forward.mask)
        for term, function in terms.items():
            value = function(forward)
            if isinstance(value, tuple):
                value, logged = value
            else:
                logged = {term.rpartition(".")[2]: (value, forward.mask.sum(dtype=jnp.float32))}
            if value is None or jnp.ndim(value):
                raise UserError(f"config.{name}.losses: {term} must return one number, a sum.")
            values.append(value)
            metrics |= logged
        return sum(values[1:], values[0]), metrics

    return total
