"""A self-critical step (Rennie et al., 2017; CAVP's Eq. 23): sample, reward, advantage, update.

The model writes a few captions of each image at random. Those that earn more than its own greedy
caption become likelier, and the others less likely. `step` is the whole of it, and the methods
below follow in the order in which it calls them.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from cavp_jax.data.batches import Batch
from cavp_jax.decoding import one_pass
from cavp_jax.decoding.beam import Beam
from cavp_jax.decoding.generate import Decoder, Sampling, decode, steps_first, teacher_force
from cavp_jax.decoding.sentence import Captions, Tokens
from cavp_jax.models.bound import Bound
from cavp_jax.models.forward import Forward
from cavp_jax.models.protocol import Memory
from cavp_jax.models.seeds import Seed, fold
from cavp_jax.runtime import devices
from cavp_jax.runtime.devices import Program
from cavp_jax.settings import SelfCriticalPhase
from cavp_jax.training.batch_rewards import BatchRewards, RewardFunction
from cavp_jax.training.losses import Scalar
from cavp_jax.training.objectives import Metrics, mean, objective
from cavp_jax.training.optimizer import TrainState
from cavp_jax.training.steps import (
    Loaded,
    PhaseRunner,
    Report,
    Setup,
    ShapesOf,
    StepInputs,
    on_devices,
    regions_of,
    token_count,
)

WHOLE = "whole"  # The label of a whole caption's seeds. A paragraph's sentences have their own.


class ScoredSamples(NamedTuple):
    samples: Captions
    reward: Float[Array, "images rows *sentences"]
    advantage: Float[Array, "images rows *sentences"]


class SavedPass(NamedTuple):
    """The forward pass that drew the samples. It waits on the device for their rewards."""

    forward: Forward
    pullback: Callable  # From the loss's gradient with respect to `forward`, to the weights'.
    statistics: PyTree


class SelfCritical(PhaseRunner):
    name = "scst"
    settings: SelfCriticalPhase

    def __init__(self, setup: Setup, settings: SelfCriticalPhase) -> None:
        # A batch needs one target, for a paragraph's sentences. Rewards read all the references.
        super().__init__(setup, settings, rows=1)
        limits = setup.codec.limits
        self.decoder = Decoder(limits.words, sentences=max(limits.sentences, 1))  # It is greedy.
        self.rewards = BatchRewards(setup.split, setup.codec, settings.reward)
        self.sample = self._pmap(self.sample_on_device)
        self.greedy = self._pmap(self.greedy_on_device)
        self.update = self._pmap(self.update_on_device, donate_state=True)

    def step(
        self, state: TrainState, batch: Loaded, inputs: StepInputs
    ) -> tuple[TrainState, Report]:
        # Both calls return at once, so the host scores the samples while the devices decode.
        samples, saved = self.sample(state, batch.device)
        greedy = self.greedy(state, batch.device) if self.settings.baseline == "greedy" else None
        scored = self.score(batch.host, samples, greedy)
        return self.update(state, batch.device, scored, saved, on_devices(inputs))

    # 1. Sample, on each device.

    def sample_on_device(
        self, state: TrainState, batch: Batch
    ) -> tuple[Captions, SavedPass | None]:
        """Draws the samples, and keeps the pass that drew them, so that the update needs no other.

        No pass is kept for beam search, for accumulation, or for a model that must read its
        samples again, such as the Transformer.
        """
        at_random = isinstance(self.sampler.strategy, Sampling)
        if not (at_random and self.samples_in_one_pass and self.runtime.accumulate == 1):
            return self._decode(state, batch, self.sampler, dropout=at_random), None
        drafts = self._greedy_drafts(state, batch)
        seed = self._seed(state, batch)

        def draw(params: PyTree) -> tuple[Forward, tuple[Captions, PyTree]]:
            model = self._bind(state._replace(params=params))
            memory, statistics = model.encode_and_update(regions_of(batch), seed)
            samples, forward = self._forward(model, memory, batch, seed, drafts, samples=None)
            return forward, (samples, statistics)

        traced: tuple = jax.vjp(draw, state.params, has_aux=True)
        forward, pullback, (samples, statistics) = traced
        return samples, SavedPass(forward, pullback, statistics)

    @property
    def sampler(self) -> Decoder:
        """The decoder that finds the samples: at random, or as beam search's best captions."""
        count = self.settings.samples
        strategy: Beam | Sampling = Sampling(count, self.settings.temperature)
        if self.settings.sampler == "beam" and count > 1:
            strategy = Beam(count, n_best=count, length_penalty=1.0)
        return dataclasses.replace(self.decoder, strategy=strategy)

    def _forward(
        self,
        model: Bound,
        memory: Memory,
        batch: Batch,
        seed: Seed,
        drafts: Tokens | None,
        samples: Captions | None,
    ) -> tuple[Captions, Forward]:
        """Draws samples and returns them with their logits. Given samples, it reads them again.

        The seed is the same both times, so the same units drop out. `drafts` are for CAAG.
        """
        seed = fold(seed, WHOLE)
        if samples is None:
            is_image = jnp.asarray(batch.images) >= 0
            samples, outputs = one_pass.sample(model, memory, is_image, self.sampler, seed)
            memory = self._with_draft(model, memory, samples, drafts)
        else:
            memory = self._with_draft(model, memory, samples, drafts)
            outputs = teacher_force(model, memory, samples, seed)
        return samples, self._predict(model, memory, outputs, samples, seed)

    def greedy_on_device(self, state: TrainState, batch: Batch) -> Captions:
        """Decodes the baseline: each image's greedy caption, with dropout off."""
        return self._decode(state, batch, self.decoder, dropout=False)

    def _decode(self, state: TrainState, batch: Batch, decoder: Decoder, dropout: bool) -> Captions:
        """Writes captions, and keeps nothing for a gradient."""

        def run(model: Bound, batch: Batch) -> Captions:
            seed = self._seed(state, batch)
            memory = model.encode(regions_of(batch), seed if dropout else None)
            is_image = jnp.asarray(batch.images) >= 0
            return decode(model, memory, is_image, decoder, fold(seed, WHOLE), dropout)[0]

        return self._without_gradient(run, state, batch)

    # 2. Reward and 3. advantage, on the host.

    def score(self, batch: Batch, samples: Captions, greedy: Captions | None) -> ScoredSamples:
        """Compares the samples with their images' references, by CIDEr-D unless told otherwise."""
        return self._with_advantage(self.rewards.against(batch), samples, greedy)

    def _with_advantage(
        self, reward_of: RewardFunction, samples: Captions, greedy: Captions | None
    ) -> ScoredSamples:
        """A sample's advantage is its reward minus the baseline's."""
        reward = reward_of(devices.gather(samples))
        if greedy:
            baseline = reward_of(devices.gather(greedy))
        else:  # The mean of the image's other samples.
            baseline = (reward.sum(1, keepdims=True) - reward) / (reward.shape[1] - 1)
        return ScoredSamples(samples, *devices.scatter((reward, reward - baseline)))

    # 4. Update, on each device.

    def update_on_device(
        self,
        state: TrainState,
        batch: Batch,
        scored: ScoredSamples,
        saved: SavedPass | None,
        inputs: Array,
    ) -> tuple[TrainState, Report]:
        """Takes the optimiser's step down the loss's gradient."""
        loss = functools.partial(self._loss, self._token_count(batch, scored))

        def read_again(model: Bound, memory: Memory, batch: Batch, extra: Any) -> tuple:
            scored, drafts = extra
            seed = self._seed(state, batch)
            _, forward = self._forward(model, memory, batch, seed, drafts, _samples_of(scored))
            return loss(forward, scored)

        if saved:  # The chain rule, in two halves: back to the logits, and from there on.
            gradient = jax.grad(loss, has_aux=True, allow_int=True)
            of_forward, metrics = gradient(saved.forward, scored)
            (gradients,) = saved.pullback(of_forward)
            statistics = saved.statistics
        else:
            extra = scored, self._greedy_drafts(state, batch)
            gradients, statistics, metrics = self._gradients(read_again, state, batch, extra)
        return self._apply(state._replace(statistics=statistics), gradients, metrics, inputs)

    def _token_count(self, batch: Batch, scored: ScoredSamples) -> Scalar:
        return token_count(scored.samples)

    def _loss(
        self, count: Scalar, forward: Forward, scored: ScoredSamples
    ) -> tuple[Scalar, Metrics]:
        """Computes −Σ advantage · log p(word), over the whole batch's `count` of tokens."""
        total, metrics = self._summed_loss(forward, scored, counted=scored.samples.live)
        return self._with_loss(total / count, metrics)

    def _summed_loss(
        self, forward: Forward, scored: ScoredSamples, counted: Array
    ) -> tuple[Scalar, Metrics]:
        """Adds up `config.scst.losses`, and logs means. The default is `losses.policy_gradient`."""
        # (images, rows) becomes (1, images, rows), so all of a caption's words share its advantage.
        forward = forward._replace(advantage=steps_first(scored.advantage[..., None]))
        total, metrics = objective(self.settings, self.name)(forward)
        means = {
            "reward": mean(scored.reward, counted),
            "advantage": mean(scored.advantage, counted),
            "tokens": (forward.mask.sum(dtype=jnp.float32), counted.sum(dtype=jnp.float32)),
        }
        return total, means | metrics

    # For `cavp-jax check`, which compiles the step and does not run it.

    def programs(
        self,
        state: TrainState,
        batch: Loaded,
        inputs: StepInputs,
        result_shapes: ShapesOf = Program.result_shapes,
    ) -> list[Program]:
        def with_rewards(samples: Captions) -> ScoredSamples:
            reward: PyTree = jax.ShapeDtypeStruct(samples.live.shape, np.float32)
            return ScoredSamples(samples, reward, reward)

        arguments = state, batch.device
        programs = [Program(self.sample, arguments)]
        samples, saved = result_shapes(programs[0])
        scored = jax.tree.map(with_rewards, samples, is_leaf=lambda x: isinstance(x, Captions))
        if self.settings.baseline == "greedy":
            programs.append(Program(self.greedy, arguments))
        return [*programs, Program(self.update, (*arguments, scored, saved, on_devices(inputs)))]


def _samples_of(scored: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.samples, scored, is_leaf=lambda x: isinstance(x, ScoredSamples))
