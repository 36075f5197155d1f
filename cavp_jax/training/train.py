"""Training, from top to bottom: cross-entropy, then self-critical training, then the scores.

`train_checked` opens the data and the run, `train` goes through the phases, and `train_phase`
is the loop that calls a phase's step. cross_entropy.py and self_critical.py each hold one
phase's whole step.
"""

import contextlib
import errno
import functools
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
from etils import epath
from jaxtyping import PyTree
from ml_collections import ConfigDict

from cavp_jax import files
from cavp_jax.config import make_config
from cavp_jax.data.batches import prefetch
from cavp_jax.data.codec import VocabularyMap, cut_share
from cavp_jax.data.dataset import Dataset, Split
from cavp_jax.data.subwords import vocabulary_map
from cavp_jax.errors import Diverged, UserError
from cavp_jax.models.build import count_parameters, variable_shapes
from cavp_jax.report.run_page import overview
from cavp_jax.runs import migrations
from cavp_jax.runs.run import Run
from cavp_jax.runtime import devices, hosts
from cavp_jax.settings import DEFAULTS, Runtime, Settings
from cavp_jax.training import preflight, resume, sharing, transfer, validation
from cavp_jax.training.final_scores import score_run
from cavp_jax.training.optimizer import TrainState
from cavp_jax.training.phases import PhaseRunner, make_phases
from cavp_jax.training.progress import OnLog, Profiler, Progress, Reporter
from cavp_jax.training.saving import Saver, stop_requests
from cavp_jax.training.steps import StepInputs

log = logging.getLogger(__name__)


def train_and_evaluate(
    config: ConfigDict,
    workdir: files.PathLike,
    on_log: OnLog | None = None,
    *,
    keep_start: bool = False,
    accept_code: bool = False,
) -> dict[str, Any]:
    """Trains, or resumes, and scores the best weights of each phase.

    Args:
        config: As `load_config` gives it.
        workdir: The run's folder.
        on_log: Called with each row of metrics.jsonl as it is written, on the first host.
        keep_start: Resume even if the `init_from` run's weights have changed since this one began.
        accept_code: Resume even if the code has been edited since, and record that in the run.

    Returns:
        The official scores by phase and split: `result["scst"]["test"]["CIDEr"]`. Those of any
        starting weights are under "start". With several hosts, the first has them.
    """
    folder = epath.Path(workdir)
    config = make_config(config)
    start(Settings.of(config).runtime, folder)
    with hosts.failing_together():
        checked = hosts.from_leader(
            lambda: preflight.check_run(config, folder, None, keep_start, accept_code)
        )
    for caution in checked.cautions:
        log.warning(caution)
    return train_checked(config, workdir, checked, on_log=on_log)


def train_checked(
    config: ConfigDict,
    workdir: files.PathLike,
    checked: preflight.Checked,
    on_log: OnLog | None = None,
) -> dict[str, Any]:
    """Does the work of `train_and_evaluate`, for a run that has passed its check."""
    folder = epath.Path(workdir)
    settings = Settings.of(config)
    with hosts.failing_together(), _with_remedies(settings.runtime, folder), _sole_writer(folder):
        dataset = resume.open_dataset(settings.data, folder)
        config = resume.with_usable_fit(config, dataset)
        run = resume.create_or_resume(config, folder, dataset, checked.version, checked.accept_code)
        train(run, dataset, on_log)
        scores = score_run(run, dataset)
        hosts.on_leader(lambda: validation.comment_on(run))
        hosts.on_leader(lambda: files.write_bytes(folder / "report.html", overview(run)))
    return scores


def train(run: Run, dataset: Dataset, on_log: OnLog | None) -> None:
    """Trains what is left of a run's phases."""
    if hosts.from_leader(lambda: resume.has_lost_its_state(run)):
        log.warning(f"{run.folder} is finished, and has no checkpoints/last. It is only scored.")
        return
    settings = run.settings
    split = dataset.split(*settings.data.train_splits, max_regions=settings.data.max_regions)
    codec = vocabulary_map(dataset, run.vocabulary, run.limits)
    phases = make_phases(run.model, split, codec, settings, trim=True)
    validate = validation.Validation(run, dataset, codec)
    _describe(run, split, codec)

    if settings.init_from and not hosts.from_leader(lambda: run.has_weights):
        variables = hosts.from_leader(lambda: transfer.starting_variables(run, dataset))
        scores = validate("start", devices.replicate(variables | run.frozen_variables()))
        notes = {"val_cider": scores.get("val_cider")}
        hosts.on_leader(lambda: run.best["start"].save(0, variables, notes))

    if settings.xe.shared and "xe" in phases and not hosts.from_leader(run.last.numbers):
        _share_phase(run, dataset, on_log)

    for name, phase in phases.items():
        if start := hosts.from_leader(functools.partial(_starting_point, run, dataset, phase)):
            arrays, progress = start
            hosts.on_leader(run.best[name].latest)  # Only reading shows if they are damaged.
            if name == "scst":  # Whatever becomes of this phase, the earlier ones are scored.
                score_run(run, dataset, before="scst")
                if progress.step == 0:
                    progress.to_beat = validate.to_beat()
            state = phase.optimizer.restore(arrays)
            train_phase(run, phase, state, progress, functools.partial(validate, name), on_log)
    hosts.on_leader(lambda: _check_best(run, list(phases)[-1]))


def train_phase(
    run: Run,
    phase: PhaseRunner,
    state: TrainState,
    progress: Progress,
    validate: Callable[[PyTree], dict[str, float]],
    on_log: OnLog | None,
) -> None:
    """Trains from a state on the host to the end of the phase, or until it is asked to stop.

    Args:
        progress: Where `state` stands. It is updated in place.
        validate: Gives the validation scores of replicated variables, if there are any.
    """
    steps_per_epoch = phase.batches.steps_per_epoch
    steps = range(progress.step, phase.settings.epochs * steps_per_epoch)
    state = devices.replicate(state._replace(frozen=run.frozen_variables()))
    with (
        _noting_divergence(run, progress),
        stop_requests(progress) as stop_requested,
        contextlib.closing(Saver(run)) as saver,
        contextlib.closing(Reporter(run, phase, progress, on_log)) as reporter,
        contextlib.closing(Profiler(run)) as profiler,
    ):
        for step, batch in enumerate(prefetch(phase.load, steps), steps.start):
            if step == steps.start:
                phase.compile(state, batch)
            profiler.before_step(step - steps.start, state)

            # The wishes to save and to stop go through the step, so that all hosts agree on them.
            sampling = phase.sampling(step // steps_per_epoch)
            wishes = saver.is_due(), stop_requested.is_set()
            inputs = StepInputs(progress.rate_scale, sampling, *wishes)
            state, report = phase.step(state, batch, inputs)
            progress.step += 1
            save = reporter.add(report)

            scores = None
            if progress.step % steps_per_epoch == 0:
                scores = validate(state.variables)
                reporter.end_epoch(scores)
                progress.end_epoch(scores, phase.settings)
                save = True
            if save or reporter.must_stop:
                reporter.flush()
                saver.save(state, progress, scores)
            if reporter.must_stop:
                break
        saver.wait()
    # This frame can outlive the call. If PyTorch is installed, the log's library imports it, which
    # leaves a traceback behind. The next phase needs the devices' memory.
    del state


def start(runtime: Runtime, workdir: files.PathLike | None = None) -> None:
    """Joins any other hosts, and turns the compilation cache on. It must come before JAX starts."""
    cache = runtime.compilation_cache
    if runtime.distributed:
        hosts.join(
            runtime.coordinator, runtime.coordinator_bind, runtime.processes, runtime.process
        )
        if workdir and cache == DEFAULTS["runtime"]["compilation_cache"]:
            # The first host alone writes the cache, so it must be where all of them can read it.
            cache = os.fspath(files.absolute(workdir).parent / ".compilation-cache")
    devices.use_compilation_cache(cache)


def _share_phase(run: Run, dataset: Dataset, on_log: OnLog | None) -> None:
    """Trains what is left of the run's shared cross-entropy phase, and copies it into the run."""
    config, folder = hosts.from_leader(lambda: sharing.find(run, dataset))
    log.info(f"Its cross-entropy phase is in {folder}, where other runs can share it.")
    with _sole_writer(folder, wait=True):
        shared = resume.create_or_resume(config, folder, dataset)
        train(shared, dataset, on_log)
    hosts.on_leader(lambda: sharing.copy_phase(shared, run, dataset))


def _starting_point(
    run: Run, dataset: Dataset, phase: PhaseRunner
) -> tuple[dict[str, PyTree], Progress] | None:
    """Returns the arrays of the state from which a phase goes on, or None if the phase is over."""
    settings = run.settings
    saved = run.last.latest()
    progress = Progress(**saved.notes) if saved else Progress("")
    if saved and progress.phase == phase.name:
        if progress.step >= phase.settings.epochs * phase.batches.steps_per_epoch:
            return None
        log.info("Resuming %s at step %d", phase.name, progress.step)
        return migrations.upgrade_state(saved.arrays, settings.optimizer.weight_decay), progress
    if progress.phase == "scst":
        return None

    if phase.name == "scst" and settings.xe.epochs:
        variables = run.variables("xe" if settings.scst.start_from == "best" else "last")
    elif "start" in run.best:
        variables = run.variables("start")
    elif settings.init_from:
        variables = transfer.starting_variables(run, dataset)
    else:
        variables = transfer.fresh_variables(run, dataset)
    progress = progress.begin(phase.name)
    if phase.name == "xe" and run.record.start and run.record.start.new_language:
        progress.rate_scale = settings.optimizer.new_language_rate
    return phase.optimizer.start(variables).to_arrays(), progress


def _check_best(run: Run, phase: str) -> None:
    """Refuses to call a run finished if the weights to score are gone."""
    if not run.best[phase].numbers():
        raise UserError(
            f"{run.best[phase].folder} is gone. Restore it from a copy, or give `--weights last` "
            "to `evaluate`, `caption` and `export`."
        )


def _describe(run: Run, split: Split, codec: VocabularyMap) -> None:
    parameters = count_parameters(variable_shapes(run.model, run.regions.width))
    cut, _ = cut_share(codec.corpus(split), run.limits)
    images = min(run.settings.data.train_images or len(split), len(split))
    log.info(
        f"{run.folder}: {parameters:,} parameters, a vocabulary of {len(run.vocabulary):,}, "
        f"{images} training images, on {devices.describe()}; the length limits cut {cut:.1%} of "
        "the captions"
    )


@contextlib.contextmanager
def _sole_writer(folder: epath.Path, wait: bool = False) -> Iterator[None]:
    """Has the leader hold the folder's lock for all the hosts."""
    with contextlib.ExitStack() as stack:
        hosts.on_leader(lambda: stack.enter_context(files.sole_writer(folder, wait)))
        yield


@contextlib.contextmanager
def _noting_divergence(run: Run, progress: Progress) -> Iterator[None]:
    """Turns a loss that is not finite into a message that says how to go on."""
    try:
        yield
    except Diverged as cause:
        where = run, progress.phase, progress.total_steps, cause
        raise UserError(hosts.from_leader(lambda: resume.note_divergence(*where))) from None


@contextlib.contextmanager
def _with_remedies(runtime: Runtime, folder: epath.Path) -> Iterator[None]:
    """Turns a lack of memory or of disk space into a message that says what to do."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not devices.is_out_of_memory(error):
            raise
        raise UserError(
            f"Out of memory. Raise config.runtime.accumulate (now {runtime.accumulate}), or lower "
            "config.evaluation.batch_size; then run again. Accumulating gives the same updates, "
            "except that BatchNorm takes its statistics from each part of a batch."
        ) from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(
            f"{folder} cannot be written: {error.strerror}. What was saved is intact. Free some "
            "space, and run the same command again."
        ) from error
