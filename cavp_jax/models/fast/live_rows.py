"""Matrix products in which a CPU skips the rows that do not matter, such as an ended caption's.

Shapes are static, so a product is compiled for a few numbers of rows, and runs with the smallest
that holds all the live ones. An accelerator multiplies all rows, which is cheaper than branching.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

Rows = Float[Array, "rows width"]
Live = Bool[Array, " rows"] | None
Indices = Int[Array, " some"]

# Each size takes time to compile, so a product gets one for every so many multiply-adds.
_WORK_FOR_A_SIZE = 10**7
_MOST_SIZES = 10


@jax.custom_vjp
def product(x: Rows, kernel: Array, live: Live) -> Rows:
    """Computes `x @ kernel`. A skipped row's result is zero."""
    return _row_product(x, kernel, live, 0, _sizes(live, kernel.size))


def _forward(x: Rows, kernel: Array, live: Live) -> tuple[Rows, tuple]:
    return product(x, kernel, live), (x, kernel, live)


def _backward(saved: tuple, dy: Rows) -> tuple[Rows, Array, None]:
    x, kernel, live = saved
    dx = _row_product(dy, kernel, live, 1, _sizes(live, kernel.size))
    return dx, kernel_gradient(x, dy, live), None


product.defvjp(_forward, _backward)


def kernel_gradient(x: Rows, dy: Rows, live: Live) -> Array:
    """Computes Xᵀ dY. A row that does not matter has dy = 0, so leaving it out is exact."""
    return _kernel_gradient(x, dy, live, _sizes(live, x.shape[1] * dy.shape[1]))


def precision_of(x: Array) -> lax.Precision:
    """Returns the precision that keeps an accelerator from rounding a float32 product's inputs."""
    return lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT


def _sizes(live: Live, work_for_a_row: int) -> tuple[int, ...]:
    """Returns the numbers of rows to compile for, or none if skipping is not worth it."""
    rows = 0 if live is None else len(live)
    count = min(rows * work_for_a_row // _WORK_FOR_A_SIZE, _MOST_SIZES, rows)
    return tuple(math.ceil(rows * i / count) for i in range(count + 1)) if count else ()


# These two are jitted so that products of the same shapes are traced once.


@functools.partial(jax.jit, static_argnums=(3, 4))
def _row_product(x: Rows, kernel: Array, live: Live, axis: int, sizes: tuple[int, ...]) -> Rows:
    """Contracts each live row of `x` with that axis of the kernel."""

    def multiply(x: Rows) -> Rows:
        if len(x) == 1:  # For a single row, XLA uses a loop that is up to six times as slow.
            return multiply(lax.optimization_barrier(jnp.tile(x, (2, 1))))[:1]
        if axis == 0 or len(x) > len(kernel) or kernel.dtype != jnp.float32:
            return _dot(x, kernel, (1, axis))
        # A CPU is slow to read a kernel sideways, so the smaller matrix is transposed instead.
        # In bfloat16, that would make XLA multiply in float32.
        transposed = _dot(kernel, lax.optimization_barrier(x.T), (1, 0))
        return lax.optimization_barrier(transposed).T

    def some(rows: Indices, places: Indices) -> Rows:
        if not len(rows):
            return jnp.zeros((len(x), kernel.shape[1 - axis]), jnp.float32)
        return multiply(x[rows]).at[places].get(mode="fill", fill_value=0)

    return _with_fewest_rows(live, sizes, some, lambda: multiply(x)).astype(x.dtype)


@functools.partial(jax.jit, static_argnums=3)
def _kernel_gradient(x: Rows, dy: Rows, live: Live, sizes: tuple[int, ...]) -> Array:
    def some(rows: Indices, places: Indices) -> Array:
        return _dot(x[rows], dy[rows], (0, 0))

    return _with_fewest_rows(live, sizes, some, lambda: _dot(x, dy, (0, 0))).astype(x.dtype)


def _with_fewest_rows(
    live: Live,
    sizes: tuple[int, ...],
    some: Callable[[Indices, Indices], Array],
    everything: Callable[[], Array],
) -> Array:
    """Calls `some` with the rows to work on, live ones first, and each row's place among them."""
    if live is None or not sizes:
        return everything()
    order = jnp.argsort(~live, stable=True)
    places = jnp.argsort(order)
    fewer = [lambda size=size: some(order[:size], places) for size in sizes[:-1]]
    return lax.switch(jnp.sum(jnp.array(sizes) < live.sum()), [*fewer, everything])


def _dot(a: Array, b: Array, axes: tuple[int, int]) -> Array:
    contract = ((axes[0],), (axes[1],))
    return lax.dot_general(a, b, (contract, ((), ())), precision_of(a), jnp.float32)
