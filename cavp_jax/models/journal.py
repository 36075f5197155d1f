"""A history that a scan's backward pass reads without storing a copy of it for every step.

An entry is written once and never changed, and a step gives no weight to the slots that are still
empty. So the backward pass of any step may read the *last* step's entries in place of its own.
They travel backwards through the loop as the gradient of a dummy array, the `echo`. Memory then
grows with a caption's length, and not with its square.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

Entries = Float[Array, "images rows slots width"]


class Journal(NamedTuple):
    """It has an echo only inside this module's `scan`. Elsewhere it is an ordinary array."""

    entries: Entries
    echo: Entries | None = None

    def write(self, slot: Int[Array, ""], entry: Float[Array, "images rows width"]) -> "Journal":
        """Fills an empty slot. Adding, unlike setting, copies no gradient."""
        return self._replace(entries=self.entries.at[:, :, slot].add(entry))

    def read(self, function: Callable[..., Array], *arguments: Array) -> tuple[Array, "Journal"]:
        """`function(entries, *arguments)`, and the journal that the step must pass on."""
        if self.echo is None:
            return function(self.entries, *arguments), self
        return _read(function, self, arguments)


def scan(body: Callable, state: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
    """`lax.scan`, for a state that may hold journals."""
    if not _journals(state):
        return lax.scan(body, state, inputs)
    state = _change(state, lambda each: each._replace(echo=jnp.zeros_like(each.entries)))
    results = _send_back(lax.scan(body, state, inputs))
    return _change(results, lambda each: each._replace(echo=None))


def _is_journal(node: Any) -> bool:
    return isinstance(node, Journal)


def _journals(tree: PyTree) -> list[Journal]:
    return list(filter(_is_journal, jax.tree.leaves(tree, _is_journal)))


def _change(tree: PyTree, change: Callable[[Journal], Journal]) -> PyTree:
    return jax.tree.map(lambda x: change(x) if _is_journal(x) else x, tree, is_leaf=_is_journal)


@jax.custom_vjp
def _send_back(results: PyTree) -> PyTree:
    """All of the loop's results pass through, so that this runs whichever the loss uses."""
    return results


def _send_back_forward(results: PyTree) -> tuple[PyTree, list[Entries]]:
    return results, [each.entries for each in _journals(results)]


def _send_back_backward(entries: list[Entries], gradients: PyTree) -> tuple[PyTree]:
    in_order = iter(entries)
    return (_change(gradients, lambda each: each._replace(echo=next(in_order))),)


_send_back.defvjp(_send_back_forward, _send_back_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _read(function: Callable, journal: Journal, arguments: tuple) -> tuple[Array, Journal]:
    return function(journal.entries, *arguments), journal


def _read_forward(function: Callable, journal: Journal, arguments: tuple) -> tuple[tuple, tuple]:
    return (function(journal.entries, *arguments), journal), arguments


def _read_backward(function: Callable, arguments: tuple, gradients: tuple) -> tuple[Journal, tuple]:
    of_result, (from_later_steps, last_entries) = gradients
    _, pull_back = jax.vjp(function, last_entries, *arguments)
    of_entries, *of_arguments = pull_back(of_result)
    return Journal(from_later_steps + of_entries, last_entries), tuple(of_arguments)


_read.defvjp(_read_forward, _read_backward)
