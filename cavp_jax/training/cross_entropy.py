"""A cross-entropy step, with or without scheduled sampling: one program, on every device."""

import jax.numpy as jnp
from jaxtyping import Array

from cavp_jax.data.batches import Batch
from cavp_jax.decoding import one_pass
from cavp_jax.decoding.generate import steps_first, teacher_force
from cavp_jax.decoding.sentence import Tokens
from cavp_jax.models.bound import Bound
from cavp_jax.models.protocol import Memory
from cavp_jax.runtime import devices
from cavp_jax.runtime.devices import Program
from cavp_jax.settings import CrossEntropyPhase
from cavp_jax.training.losses import Scalar
from cavp_jax.training.objectives import Metrics, objective
from cavp_jax.training.optimizer import TrainState
from cavp_jax.training.steps import (
    Loaded,
    PhaseRunner,
    Report,
    Setup,
    ShapesOf,
    StepInputs,
    on_devices,
    references_of,
    token_count,
)


class CrossEntropy(PhaseRunner):
    name = "xe"
    settings: CrossEntropyPhase

    def __init__(self, setup: Setup, settings: CrossEntropyPhase) -> None:
        super().__init__(setup, settings, rows=settings.captions)
        self.plain = self._pmap(self.update_on_device, donate_state=True)
        self.scheduled = self._pmap(self.update_on_device, donate_state=True, scheduled=True)

    def step(
        self, state: TrainState, batch: Loaded, inputs: StepInputs
    ) -> tuple[TrainState, Report]:
        update = self.scheduled if inputs.sampling else self.plain
        return update(state, batch.device, on_devices(inputs))

    def update_on_device(
        self, state: TrainState, batch: Batch, inputs: Array, scheduled: bool = False
    ) -> tuple[TrainState, Report]:
        """Raises the probability of the references. `inputs` is a `StepInputs` as an array."""
        count = token_count(references_of(batch))
        probability = StepInputs(*inputs).sampling

        def loss(
            model: Bound, memory: Memory, batch: Batch, drafts: Tokens | None
        ) -> tuple[Scalar, Metrics]:
            truth = references_of(batch)
            seed = self._seed(state, batch)
            drafted = self._with_draft(model, memory, truth, drafts)
            if scheduled and self.samples_in_one_pass:
                outputs = one_pass.scheduled_sampling(model, memory, truth, seed, probability)
            else:
                outputs = teacher_force(
                    model, drafted, truth, seed, probability if scheduled else None
                )
            forward = self._predict(model, drafted, outputs, truth, seed)
            forward = forward._replace(stop=outputs.stop)
            if head := self.model.cloned_head:
                expert = steps_first(jnp.asarray(batch.targets.roles, jnp.int32))
                forward = forward._replace(expert=expert, cloned=forward.attention[head])
            total, metrics = objective(self.settings, self.name)(forward)
            return self._with_loss(total / count, metrics)

        drafts = self._greedy_drafts(state, batch)
        gradients, statistics, metrics = self._gradients(loss, state, batch, drafts)
        return self._apply(state._replace(statistics=statistics), gradients, metrics, inputs)

    def sampling(self, epoch: int) -> float:
        xe = self.settings
        return min(xe.sampling_cap, xe.sampling_step * (epoch // xe.sampling_every))

    def compile(self, state: TrainState, batch: Loaded) -> None:
        if self.sampling(self.settings.epochs - 1):
            spare = devices.replicate(devices.unreplicate(state))
            self.step(spare, batch, StepInputs(sampling=1.0))

    def programs(
        self,
        state: TrainState,
        batch: Loaded,
        inputs: StepInputs,
        result_shapes: ShapesOf = Program.result_shapes,
    ) -> list[Program]:
        update = self.scheduled if inputs.sampling else self.plain
        return [Program(update, (state, batch.device, on_devices(inputs)))]
