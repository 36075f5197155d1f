"""CAVP's visual policy (Zha et al., §3.2.1): four attention heads that choose what to look at."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from cavp_jax.models import fast
from cavp_jax.models.attention import Attention, Query, blend
from cavp_jax.models.inputs import Image
from cavp_jax.models.layers import (
    LSTM,
    Linear,
    LSTMState,
    MergedLinear,
    add_gates,
    lstm_input_projection,
)
from cavp_jax.models.protocol import Position, Weights

Vector = Float[Array, "images rows hidden"]
Gates = dict[str, Float[Array, "*rows gates"]]  # By LSTM.

OPTIONS = {
    "context": ("history", "last"),
    "composition": ("linear", "difference"),
    "lstms": ("shared", "context", "separate"),
}
# No squashing follows these maps, so a rate that suits the LSTMs can inflate their results.
PROJECTIONS = ("image", "compose_context", "compose_region")


class Memory(NamedTuple):
    """What the heads need of an image. A *key* is an item times Eq. 2's W_q."""

    image: Image
    single_keys: Float[Array, "images 1 regions attention"]
    parts: Float[Array, "images regions hidden"]  # Each region's term of cᵢ.
    part_keys: Float[Array, "images 1 regions attention"]
    pooled_key: Float[Array, "images attention"]
    gates: Gates  # g's term of each LSTM's gates.
    queries: dict[str, MergedLinear]  # By LSTM: Eq. 2's W_h of all the heads that read it.


class History(NamedTuple):
    """{g, v₁, v₂, …} with the context head's keys; for last-step context, one entry and no key."""

    values: fast.AppendOnlyHistory
    keys: fast.AppendOnlyHistory | None


class VisualPolicy(nn.Module):
    """One step is `observe`, `append` and then a call. `CAVPBase` describes the fields."""

    hidden: int
    attention: int
    context: str
    composition: str
    lstms: str
    make_head: Callable[[str], Attention]

    @property
    def heads_by_lstm(self) -> dict[str, list[str]]:
        """Which heads read each LSTM. An LSTM is named after the first of them (Eq. 14)."""
        others = ["context", "composition", "output"]
        if self.context == "last":
            others.remove("context")  # It attends to nothing.
        count = {"shared": 0, "context": 1, "separate": len(others)}[self.lstms]
        return {"single": ["single", *others[count:]]} | {head: [head] for head in others[:count]}

    def setup(self) -> None:
        self.lstm = {name: LSTM(self.hidden) for name in self.heads_by_lstm}
        self.pooled_share = {name: lstm_input_projection(self.hidden) for name in self.lstm}
        self.word_share = {name: lstm_input_projection(self.hidden) for name in self.lstm}
        self.single_head = self.make_head("single")
        self.context_head = self.make_head("context")
        self.composition_head = self.make_head("composition")
        self.output_head = self.make_head("output")
        # Eq. 7 is linear, W_c [f; rᵢ] = W_f f + W_r rᵢ, so no step multiplies every region.
        self.compose_context = Linear(self.hidden, bias=False, fan_in=2 * self.hidden, per_row=True)
        self.compose_region = Linear(self.hidden, fan_in=2 * self.hidden)

    def encode(self, image: Image) -> Memory:
        regions, pooled = image.regions, image.pooled
        parts = self.compose_region(regions) if self.composition == "linear" else -regions
        return Memory(
            image.to_compute_dtype(),
            single_keys=fast.to_compute_dtype(self.single_head.key(regions))[:, None],
            parts=fast.to_compute_dtype(parts),
            part_keys=fast.to_compute_dtype(self.composition_head.key(parts, bias=False))[:, None],
            pooled_key=self.output_head.key(pooled),
            gates={name: project(pooled)[:, None] for name, project in self.pooled_share.items()},
            queries={
                name: MergedLinear.of(
                    [getattr(self, f"{h}_head").query for h in heads], self.hidden
                )
                for name, heads in self.heads_by_lstm.items()
            },
        )

    def embed(self, memory: Memory, x: Float[Array, "*rows embedding"]) -> Gates:
        """Returns the terms of g and of the word x in each LSTM's gates."""
        return {
            name: add_gates(project(x), memory.gates[name])
            for name, project in self.word_share.items()
        }

    def initial_lstms(self, shape: tuple[int, ...]) -> dict[str, LSTMState]:
        return {name: LSTMState.zeros(*shape, self.hidden) for name in self.lstm}

    def empty_history(self, shape: tuple[int, ...], slots: int) -> History:
        def empty(slots: int, width: int) -> fast.AppendOnlyHistory:
            return fast.AppendOnlyHistory(fast.to_compute_dtype(jnp.zeros((*shape, slots, width))))

        if self.context == "last":
            return History(empty(1, self.hidden), None)
        return History(empty(slots, self.hidden), empty(slots, self.attention))

    def append(self, history: History, v: Vector, slot: Position) -> History:
        """Writes v and its key into an empty slot of the history."""
        if history.keys is None:
            return History(history.values._replace(entries=v[:, :, None]), None)
        key = self.context_head.key(v)
        return History(history.values.write(slot, v), history.keys.write(slot, key))

    def observe(
        self, lstms: dict[str, LSTMState], language: Vector, embedded: Gates
    ) -> dict[str, LSTMState]:
        """Eqs. 3 and 4: hᵛ = LSTM([hˡ; g; x])."""
        return {
            name: lstm(lstms[name], language, gates=embedded[name])
            for name, lstm in self.lstm.items()
        }

    def __call__(
        self, memory: Memory, lstms: dict[str, LSTMState], history: History, newest: Position
    ) -> tuple[Vector, Weights, History]:
        """Chooses the visual output v, given the history's entries 0 to `newest`.

        Returns:
            v, each head's weights, and the history that the step must pass on.
        """
        query: dict[str, Query] = {}
        for name, heads in self.heads_by_lstm.items():
            queries = jnp.split(memory.queries[name](lstms[name].h), len(heads), axis=-1)
            query.update(zip(heads, queries, strict=True))

        weights = {}
        single, weights["single"] = self.choose_region(query["single"], memory)
        if history.keys is None:
            context = history.values.entries[:, :, 0]  # Eq. 8: the last visual output.
        else:
            context, weights["context"], history = self.choose_context(
                query["context"], history, newest
            )
        composed, weights["composition"] = self.compose(query["composition"], memory, context)
        v, weights["output"] = self.choose_output(query["output"], memory, single, composed)
        return fast.to_compute_dtype(v), weights, history

    def choose_region(self, query: Query, memory: Memory) -> tuple[Vector, Array]:
        """Eq. 5: attends to the regions rᵢ."""
        weights = self.single_head.over_regions(query, memory.single_keys, memory.image.mask)
        return fast.blend_regions(weights, memory.image.regions), weights

    def choose_context(
        self, query: Query, history: History, newest: Position
    ) -> tuple[Vector, Array, History]:
        """Eq. 6: attends to the earlier visual outputs."""
        assert history.keys is not None
        written = jnp.arange(history.keys.entries.shape[2]) <= newest
        weights, keys = self.context_head.over_history(query, history.keys, written)
        context, values = history.values.read(blend, weights)
        return (
            fast.save_for_backward(fast.to_compute_dtype(context)),
            weights,
            History(values, keys),
        )

    def compose(self, query: Query, memory: Memory, context: Vector) -> tuple[Vector, Array]:
        """Eqs. 7 and 11: attends to the cᵢ = common + partᵢ, each a region in the light of context.

        The weights sum to 1, so `common` passes through the attention unchanged.
        """
        head = self.composition_head
        common = self.compose_context(context) if self.composition == "linear" else context
        weights = head.over_regions(query, memory.part_keys, memory.image.mask, head.key(common))
        return common + fast.blend_regions(weights, memory.parts), weights

    def choose_output(
        self, query: Query, memory: Memory, single: Vector, composed: Vector
    ) -> tuple[Vector, Array]:
        """Eq. 13: attends to the single feature, the composed feature and g."""
        pair_keys = self.output_head.key(jnp.stack([single, composed], axis=2))
        keys = [pair_keys[:, :, 0], pair_keys[:, :, 1], memory.pooled_key[:, None]]
        weights = self.output_head.over_few(query, keys)
        of_single, of_composed, of_pooled = jnp.split(weights, 3, axis=-1)
        pooled = memory.image.pooled[:, None]
        return of_single * single + of_composed * composed + of_pooled * pooled, weights
