"""Estimating a pretrained network's time from its size, so that its weights are not needed."""

import functools
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp

from cavp_jax.runtime import devices
from cavp_jax.vision import text_tower
from cavp_jax.vision.feature_spec import FeatureSpec

_DETR_FLOPS_A_PIXEL = 2e5  # Its paper gives 86 billion multiply-adds at about 800 × 1,066.
_SMOLVLM_TOWER = 768  # Its width, which is not that of its features.
_EFFICIENCY = 0.6  # Assumed of a whole network on an accelerator, beside one large product.


def photograph_seconds(spec: FeatureSpec, pixels: int) -> float:
    """Estimates a backbone's time for one photograph, on this host."""
    if not spec.grid:
        return _DETR_FLOPS_A_PIXEL * pixels / _flops_a_second()
    width = _SMOLVLM_TOWER if spec.facts.network == "smolvlm" else spec.width
    return _transformer_flops(width, spec.facts.patches**2) / _flops_a_second()


def sentence_seconds(width: int) -> float:
    """Estimates the time of SigLIP's text tower for one sentence, on this host."""
    return _transformer_flops(width, text_tower.LENGTH) / _flops_a_second()


def _transformer_flops(width: int, tokens: int) -> float:
    """Counts the floating-point operations of a base or a large Transformer, for one input."""
    layers = 24 if width >= 1024 else 12
    return layers * tokens * width * (24 * width + 4 * tokens)


@functools.cache
def _flops_a_second() -> float:
    """Times a matrix product, and scales its rate to a network on all of this host's devices."""
    on_cpu = jax.default_backend() == "cpu"
    side = 1024 if on_cpu else 8192
    matrix = jnp.ones((side, side), devices.precision())
    product = jax.jit(
        lambda x, y: jnp.dot(x, y.T, precision="highest", preferred_element_type="f4")
    )
    seconds = seconds_of(lambda: product(matrix, matrix).block_until_ready())
    # CPU devices share the cores, and there a backbone runs at the rate of this product.
    factor = 1 if on_cpu else _EFFICIENCY * jax.local_device_count()
    return factor * 2 * side**3 / seconds


def seconds_of(work: Callable[[], object], times: int = 3) -> float:
    """Times one call, after a first that compiles."""
    work()
    began = time.perf_counter()
    for _ in range(times):
        work()
    return (time.perf_counter() - began) / times
