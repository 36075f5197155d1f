"""What the layers know about the call that they are in, while JAX traces it.

Like `jax.default_matmul_precision`, it is set by a `with` block, so no model has to pass it on.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool


class Context(NamedTuple):
    enabled: bool = False
    precision: str = "float32"  # Of products.
    platform: str | None = None  # cpu, gpu or tpu, if the program is not for this machine.
    row_mask: Bool[Array, "*steps images rows"] | None = None  # The rows whose results matter.
    blank_skipped_rows: bool = False  # For checks: at any size, as a CPU does at large ones.
    next_tap: Callable | None = None  # Set inside `loop.scan`,
    step_trace: Any = None  # with JAX's trace of its step.


_CURRENT = contextvars.ContextVar("fast path", default=Context())  # noqa: B039 (It is immutable.)
current = _CURRENT.get


@contextlib.contextmanager
def using(**changes: Any) -> Iterator[None]:
    """Changes fields of the context inside a `with` block."""
    token = _CURRENT.set(current()._replace(**changes))
    try:
        yield
    finally:
        _CURRENT.reset(token)


def row_mask(live: Bool[Array, "*steps images rows"]) -> contextlib.AbstractContextManager:
    """Lets the layers with `per_row=True` skip the rows that are not live."""
    return using(row_mask=live)


def live_rows_or_all(shape: tuple[int, ...]) -> Bool[Array, "*steps images rows"]:
    """Returns the mask of the rows whose results matter, for an input with these leading axes."""
    live = current().row_mask
    return jnp.ones(shape, bool) if live is None else live


def compiling_for(platform: str) -> contextlib.AbstractContextManager:
    """Lays out what is traced in the block for a `cpu`, `gpu` or `tpu` that need not be here."""
    return using(platform=platform)


def platform() -> str:
    return current().platform or jax.default_backend()


def to_compute_dtype(x: Array) -> Array:
    """Rounds an array that will be stored and read many times to the products' precision."""
    return x.astype(current().precision) if current().enabled else x
