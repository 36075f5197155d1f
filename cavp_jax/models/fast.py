"""The tricks that make training fast, kept out of the models' equations.

Nearly all of a captioner's work is `product(x, kernel)`. Three things speed it up, and none
changes the value or the gradient of a row that matters:

* The kernel's dtype is the product's. Cast the kernels to bfloat16 and every product, forward
  and backward, runs in bfloat16 with float32 results.
* Given the `live` rows, a CPU multiplies those alone: see `live_rows.py`.
* Inside `scan`, a kernel's gradient is one large product after the loop, instead of a small one
  added to a kernel-sized buffer at every step.

The last two need to know about the loop around a layer. That travels with the weights, as a Flax
variable collection of `HINTS`, and only a layer that was built with `per_row=True` reads it.

`scan` also stores little for its backward pass: the results of products, and what is marked with
`keep`. The rest is cheaper to compute again than to write to memory and read back.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, PyTree

from cavp_jax.models import journal
from cavp_jax.models.live_rows import Live, Rows, kernel_gradient, row_product

State = TypeVar("State")
Result = TypeVar("Result")
Tap = tuple[Array, Array]
Bias = Float[Array, " width"] | None

HINTS = "fast_hints"
_CALLS = "fast_calls"  # The collection in which `scan` learns which products a step makes.
_KEPT = "fast_kept"
_WORTH_STORING = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.save_only_these_names(_KEPT), jax.checkpoint_policies.dots_saveable
)


def product(
    x: Float[Array, "*rows a"],
    kernel: Float[Array, "a b"],
    live: Bool[Array, "*leading"] | None = None,
    tap: Tap | None = None,
) -> Float[Array, "*rows b"]:
    """`x @ kernel`, in the kernel's dtype, with a float32 result.

    `live` covers the first axes of `x`. Where it is false, the result is finite but arbitrary.
    """
    rows = x.reshape(-1, x.shape[-1])
    if live is not None:
        if x.shape[: live.ndim] != live.shape:
            raise ValueError(
                f"A Linear that skips rows got an input shaped {x.shape}, which does not start "
                f"with the rows' axes, {live.shape}. Leave out per_row=True for this layer."
            )
        live = jnp.repeat(live.ravel(), len(rows) // live.size)
    y = _product(rows, kernel if tap is None else lax.stop_gradient(kernel), live, tap)
    return keep(y).reshape(*x.shape[:-1], kernel.shape[1])


def keep(x: Array) -> Array:
    """Marks a result as dearer to compute again than to store for `scan`'s backward pass."""
    return checkpoint_name(x, _KEPT)


def add_bias(y: Float[Array, "*rows b"], bias: Bias) -> Float[Array, "*rows b"]:
    return y if bias is None else y + jnp.broadcast_to(bias, y.shape)


def hinted_affine(layer: nn.Module, x: Array, kernel: Array, bias: Bias) -> Array:
    """`product` plus the bias, with whatever the caller has put among the layer's variables."""
    if not layer.has_variable(HINTS, "live"):
        return add_bias(product(x, kernel), bias)
    layer.sow(_CALLS, "inputs", (x, bias))  # It does nothing, except in `scan`'s survey.
    tap = None
    if taps := layer.get_variable(HINTS, "taps", ()):  # One for each call that is still to come.
        tap = taps[0]
        layer.put_variable(HINTS, "taps", taps[1:])
        bias = lax.stop_gradient(bias)
    return add_bias(product(x, kernel, layer.get_variable(HINTS, "live"), tap), bias)


def with_hints(
    variables: PyTree, live: Bool[Array, "..."], taps: dict[tuple, list[Tap]] | None = None
) -> PyTree:
    """The variables, with `live` beside every kernel. `taps` are by a layer's path."""
    hints: dict[tuple, Any] = {}
    for *layer, name in flatten_dict(variables.get("params", {})):
        if name == "kernel":
            hints[(*layer, "live")] = live
    for path, layers_taps in (taps or {}).items():
        hints[(*path, "taps")] = tuple(layers_taps)
    return {**variables, HINTS: unflatten_dict(hints)}


def only(module: nn.Module, live: Bool[Array, "..."], work: Callable[[Any], Result]) -> Result:
    """`work(module)`, from inside a module's method, when only the live rows' results matter."""
    unbound, variables = module.unbind()
    result: Any = unbound.apply(with_hints(variables, live), method=work)
    return result


def scan(
    module: nn.Module,
    step: Callable[[Any, State, Any], tuple[State, Any]],
    state: State,
    inputs: PyTree,
    live: Bool[Array, "steps ..."],
) -> tuple[State, Any]:
    """`lax.scan` of `step(module, state, inputs[t])`, with the kernels' gradients deferred.

    Every per-row product in `step` gets a *tap*: a pair of dummy per-step inputs. The backward pass
    hands the product's input x and its cotangent dy to the tap as if they were the tap's gradient.
    The scan stacks them over time, and `_taps` turns the stacks into the kernel's gradient Xᵀ dY,
    and the bias's.
    """
    unbound, variables = module.unbind()

    def survey() -> PyTree:
        first = jax.tree.map(lambda x: x[0], inputs)
        hinted = with_hints(variables, live[0])
        return unbound.apply(hinted, state, first, method=step, mutable=[_CALLS])[1].get(_CALLS, {})

    def body(state: State, now: tuple) -> tuple[State, Any]:
        inputs, live, taps = now
        hinted = with_hints(variables, live, taps)
        return unbound.apply(hinted, state, inputs, method=step, mutable=[HINTS])[0]

    weights, taps = flatten_dict(variables.get("params", {})), dict[tuple, list[Tap]]()
    for (*layer, _), calls in flatten_dict(jax.eval_shape(survey)).items():
        for x, added in calls:
            rows = math.prod(x.shape[:-1])
            live_rows = jnp.repeat(live, rows // live[0].size)
            bias = None if added is None else weights[(*layer, "bias")]
            tap = _taps((len(live), rows), weights[(*layer, "kernel")], bias, live_rows)
            taps.setdefault(tuple(layer), []).append(tap)
    repeated = jax.checkpoint(body, prevent_cse=False, policy=_WORTH_STORING)
    return journal.scan(repeated, state, (inputs, live, taps))


@jax.custom_vjp
def _product(x: Rows, kernel: Array, live: Live, tap: Tap | None) -> Rows:
    return row_product(x.astype(kernel.dtype), kernel, 0, live)


def _product_forward(x: Rows, kernel: Array, live: Live, tap: Tap | None) -> tuple[Rows, tuple]:
    x = x.astype(kernel.dtype)
    return row_product(x, kernel, 0, live), (x, kernel, live, None if tap is None else ())


def _product_backward(saved: tuple, dy: Rows) -> tuple:
    x, kernel, live, tapped = saved
    dy = dy.astype(kernel.dtype)
    dx = row_product(dy, kernel, 1, live)
    if tapped is None:
        return dx, kernel_gradient(x, dy, live), None, None
    return dx, None, None, (x, dy)


_product.defvjp(_product_forward, _product_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _taps(shape: tuple[int, int], kernel: Array, bias: Bias, live: Live) -> Tap:
    x, y = (jnp.zeros((*shape, width), kernel.dtype) for width in kernel.shape)
    return x, y


def _taps_forward(
    shape: tuple[int, int], kernel: Array, bias: Bias, live: Live
) -> tuple[Tap, tuple]:
    return _taps(shape, kernel, bias, live), (bias, live)


def _taps_backward(shape: tuple[int, int], saved: tuple, stacks: Tap) -> tuple[Array, Bias, None]:
    bias, live = saved
    x, dy = (stack.reshape(math.prod(shape), -1) for stack in stacks)
    of_bias = None if bias is None else dy.sum(0, dtype=bias.dtype)
    return kernel_gradient(x, dy, live), of_bias, None


_taps.defvjp(_taps_forward, _taps_backward)
