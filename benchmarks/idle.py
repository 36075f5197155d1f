"""python -m benchmarks.idle: how long the devices would wait for the host.

The host does all of its work in `coco_cavp`'s steps: it loads 36 × 2048 features, scores captions
against COCO's, and hands arrays to eight devices. The devices' own work is replaced by a wait.
"""

import argparse
import collections
import dataclasses
import itertools
import pathlib
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from benchmarks import workload
from cavp_jax.config import load_config, make_config
from cavp_jax.data.batches import prefetch
from cavp_jax.data.codec import VocabularyMap
from cavp_jax.data.dataset import Dataset, Split
from cavp_jax.data.prepare import prepare
from cavp_jax.data.readers.entries import Caption, Entry
from cavp_jax.decoding.sentence import Captions
from cavp_jax.models.build import build_model
from cavp_jax.runs.run import limits_for
from cavp_jax.runtime import devices
from cavp_jax.settings import Settings
from cavp_jax.training.phases import CrossEntropy, PhaseRunner, SelfCritical, make_phases
from cavp_jax.training.steps import StepInputs

_WIDE_IMAGES = 1000  # Of 36 × 2048 features: 147 MB, more than a processor's caches hold.
_SHARES = {"sample": 0.33, "greedy": 0.12, "update": 0.55}  # Of a self-critical step's time.


@dataclasses.dataclass
class Pending:
    """A result that the host gets only when the devices would have finished it."""

    value: np.ndarray
    ready_at: float

    def __array__(self, *arguments: Any, **options: Any) -> np.ndarray:
        time.sleep(max(0, self.ready_at - time.perf_counter()))
        return self.value


@dataclasses.dataclass
class Clock:
    """The devices' queue: a program starts when it has been sent and the one before has ended."""

    free_at: float = 0.0
    busy: float = 0.0

    def program(self, seconds: float, result: Callable[[], PyTree]) -> Any:
        def launch(*arguments: PyTree) -> PyTree:
            self.free_at = max(self.free_at, time.perf_counter()) + seconds
            self.busy += seconds
            return jax.tree.map(lambda value: Pending(value, self.free_at), result())

        return launch


def idle_share(phase: PhaseRunner, written: list[Captions], step_seconds: float) -> float:
    """`written` stands for the samples of each step. Reports are read late, as in training."""
    clock, current = Clock(), [written[0]]

    def report() -> PyTree:
        return None, np.zeros(1)

    def first(rows: int) -> Callable[[], PyTree]:
        def divide(x: Any) -> np.ndarray:
            return x[:, :rows].reshape(jax.local_device_count(), -1, rows, *x.shape[2:])

        return lambda: jax.tree.map(divide, current[0])

    if isinstance(phase, SelfCritical):
        phase.sample = clock.program(step_seconds * _SHARES["sample"], lambda: (first(5)(), None))
        phase.greedy = clock.program(step_seconds * _SHARES["greedy"], first(1))
        phase.update = clock.program(step_seconds * _SHARES["update"], report)
    else:
        assert isinstance(phase, CrossEntropy)
        phase.plain = clock.program(step_seconds, report)

    reports: collections.deque = collections.deque()
    no_state: Any = None
    for step, batch in enumerate(prefetch(phase.load, range(len(written)))):
        if step == len(written) // 10:  # The steps before it warm up.
            began, clock.busy = max(clock.free_at, time.perf_counter()), 0.0
        current[0] = written[step]
        reports.append(phase.step(no_state, batch, StepInputs())[1])
        if len(reports) > 2:
            np.asarray(reports.popleft())
    return 1 - clock.busy / (clock.free_at - began)


def _split(folder: pathlib.Path, captions: dict[str, list[str]]) -> Split:
    """All of the captions, with the features of a few images over and over."""
    entries = {key: Entry(key, [*map(Caption, texts)], "train") for key, texts in captions.items()}
    prepare(entries, workload.random_features(list(entries), 1, 2), folder / "text")
    few = dict(itertools.islice(captions.items(), _WIDE_IMAGES))
    wide = workload.make_dataset(folder / "wide", few, paragraphs=False).split("train")

    class Wide(Split):
        def read(self, images: np.ndarray) -> Any:
            return wide.read(np.where(images < 0, -1, images % len(wide)))

    return Wide(Dataset(folder / "text"), ["train"], 0)


def measure(
    captions: dict[str, list[str]], step_times: list[float], steps: int
) -> Iterator[tuple[str, float, float]]:
    """A phase, the milliseconds that its step takes the devices, and their idle share."""
    settings = Settings.of(make_config(load_config("coco_cavp")))
    with tempfile.TemporaryDirectory() as folder:
        split = _split(pathlib.Path(folder), captions)
        vocabulary = workload.make_vocabulary(split.dataset)
        model = build_model(settings.model, settings.caag, len(vocabulary))
        codec = VocabularyMap(split.dataset, vocabulary, limits_for(model, settings.data))
        phases = make_phases(model, split, codec, settings)
        # An image's own references share the most n-grams with them, and so cost the most to score.
        references = dataclasses.replace(phases["scst"].batches, rows=5)
        targets = [references(step).targets for step in range(steps)]
        written: Any = [Captions(each.tokens, each.live) for each in targets]  # type: ignore[arg-type]
        for (name, phase), milliseconds in itertools.product(phases.items(), step_times):
            yield name, milliseconds, idle_share(phase, written, milliseconds / 1000)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.idle", description=__doc__)
    parser.add_argument(
        "--milliseconds",
        nargs="+",
        type=float,
        default=[20, 35, 71],
        help="the devices take a step",
    )
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    captions = workload.coco_captions() or sys.exit("This needs pycocoevalcap's SPICE jar.")
    for name, milliseconds, share in measure(captions, options.milliseconds, options.steps):
        print(f"{name}, {milliseconds:g} ms: {devices.describe()} would be idle for {share:.1%}")


if __name__ == "__main__":
    main()
