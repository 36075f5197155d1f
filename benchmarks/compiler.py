"""What XLA's GPU compiler makes of a config's programs. These are counts, and need no GPU."""

import argparse
import functools
import math
import pathlib
import re
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image

from benchmarks.workload import CLASSES, PARAGRAPH_CLASSES
from cavp_jax.cli import process
from cavp_jax.config import load_config
from cavp_jax.data.facts import DataFacts
from cavp_jax.estimate.accelerators import TARGETS, Target
from cavp_jax.estimate.dry_run import DryRun
from cavp_jax.inference.evaluate import SplitDecoder
from cavp_jax.inference.make_decoder import make_decoder
from cavp_jax.runtime import devices
from cavp_jax.settings import Settings
from cavp_jax.training.steps import PhaseRunner, StepInputs
from cavp_jax.vision import extractor, layers
from cavp_jax.vision.feature_spec import FeatureSpec

PROGRAMS = ("xe_step", "xe_step_scheduled", "sample", "greedy", "scst_update", "beam")

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) \(.*?\{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_WEIGHT = re.compile(r"b?f\d+\[(\d{4,}|[5-9]\d\d),\d{3,}\]")  # A matrix of 500 rows or more.
_KERNELS = ("fusion", "custom-call", "copy", "sort")


class Instruction(NamedTuple):
    name: str
    shape: str
    kind: str
    operands: list[str]
    attributes: str

    @property
    def sizes(self) -> list[int]:
        """The bytes of each of its results."""
        return [
            math.prod(int(n) for n in lengths.split(",") if n) * int(bits or 8) // 8
            for bits, lengths in _ARRAY.findall(self.shape)
        ]

    @property
    def elements(self) -> int:
        """The number of elements in its largest result."""
        arrays = _ARRAY.findall(self.shape)
        return max(math.prod(int(n) for n in lengths.split(",") if n) for _, lengths in arrays)

    def called(self, attribute: str) -> str:
        return re.findall(rf"{attribute}=%([\w.-]+)", self.attributes)[0]


Computation = dict[str, Instruction]  # The last one gives its result.


class Counts:
    """The kernels of optimised HLO, and the bytes that they read and write."""

    def __init__(self, hlo: str) -> None:
        self.computations: dict[str, Computation] = {}
        for is_entry, name, text in _COMPUTATION.findall(hlo):
            found = filter(None, map(_INSTRUCTION.match, text.splitlines()))
            self.computations[name] = {
                m[1]: Instruction(m[1], m[2], m[3], re.findall(r"%([\w.-]+)", m[4]), m[5])
                for m in found
            }
            if is_entry:
                self.entry = self.computations[name]

    def loops(self, computation: Computation) -> Iterator[tuple[Computation, int | None]]:
        """The bodies of its own loops, each with its number of passes if that is fixed."""
        for instruction in computation.values():
            if instruction.kind == "while":
                passes = re.findall(r'known_trip_count":\{"n":"(\d+)', instruction.attributes)
                body = self.computations[instruction.called("body")]
                yield body, int(passes[0]) if passes else None

    def kernels(self, computation: Computation) -> list[int]:
        """Its own, and then those in one pass through each loop."""
        outside_loops = sum(instruction.kind in _KERNELS for instruction in computation.values())
        return [
            outside_loops,
            *(n for body, _ in self.loops(computation) for n in self.kernels(body)),
        ]

    def traffic(self, computation: Computation, steps: int) -> int:
        """A loop that may stop early counts as `steps` passes. Caches are not counted."""
        kernels = [each for each in computation.values() if each.kind in _KERNELS]
        return sum(self.bytes_of(kernel, computation) for kernel in kernels) + sum(
            (passes or steps) * self.traffic(body, steps)
            for body, passes in self.loops(computation)
        )

    def weights_rewritten(self, computation: Computation) -> int:
        """Counts the kernels in its loops that pad, convert or copy a constant matrix."""
        count = 0
        for body, _ in self.loops(computation):
            passed_on = [body[name] for name in list(body.values())[-1].operands]
            matrices = {
                each.name: each.elements
                for each in passed_on
                if each.kind == "get-tuple-element" and _WEIGHT.match(each.shape)
            }
            count += self.weights_rewritten(body) + sum(
                any(
                    matrices[name] <= kernel.elements
                    for name in kernel.operands
                    if name in matrices
                )
                for kernel in body.values()
                if kernel.kind in ("fusion", "copy")
                and not re.search("gemm|dot|scatter|gather", kernel.name)
            )
        return count

    def bytes_of(self, kernel: Instruction, around: Computation) -> int:
        read = [sum(around[name].sizes) for name in kernel.operands]
        if kernel.kind == "custom-call":  # Its further results are workspace.
            return sum(read) + kernel.sizes[0]
        if kernel.kind != "fusion":
            return sum(read) + sum(kernel.sizes)
        inside = self.computations[kernel.called("calls")]
        read_inside = (_used(each, inside) for each in inside.values() if each.kind == "parameter")
        return sum(read_inside) + _written(list(inside.values())[-1], inside)


def _used(array: Instruction, inside: Computation) -> int:
    """A fusion reads only the part that it slices out, and nothing of what it updates in place."""
    total = 0
    for user in (each for each in inside.values() if array.name in each.operands):
        if user.kind == "bitcast":
            total += _used(user, inside)
        elif user.kind in ("slice", "dynamic-slice", "gather"):
            total += sum(user.sizes)
        elif user.kind != "dynamic-update-slice" or user.operands[0] != array.name:
            total += sum(array.sizes)
    return min(total, sum(array.sizes))


def _written(result: Instruction, inside: Computation) -> int:
    if result.kind in ("tuple", "bitcast"):
        return sum(_written(inside[name], inside) for name in result.operands)
    is_update = result.kind == "dynamic-update-slice"
    return sum((inside[result.operands[1]] if is_update else result).sizes)


def _programs(dry_run: DryRun, phases: dict[str, PhaseRunner]) -> dict[str, devices.Program]:
    programs: dict[str, devices.Program] = {}
    split, codec = dry_run.data
    for name, titles in (("xe", ["xe_step"]), ("scst", ["sample", "greedy", "scst_update"])):
        if name not in phases:
            continue
        phase = phases[name]
        state, batch = devices.replicate(phase.optimizer.start(dry_run.variables)), phase.load(0)
        assert dry_run.target
        *rollouts, update = phase.programs(state, batch, StepInputs(), dry_run.target.result_shapes)
        programs |= dict(zip(titles, rollouts, strict=False)) | {titles[-1]: update}
        if name == "xe":
            (programs["xe_step_scheduled"],) = phase.programs(state, batch, StepInputs(sampling=1))
    decoder = make_decoder(dry_run.settings.decode, codec.vocabulary, codec.limits)
    beam = SplitDecoder(dry_run.model, decoder, dry_run.precision, len(split)).program
    inputs = batch.device.images, batch.device.seeds, batch.device.regions
    return programs | {"beam": devices.Program(beam, (state.variables, *inputs))}


def count(
    settings: Settings, target: Target, names: list[str], keep: pathlib.Path | None = None
) -> Iterator[dict[str, Any]]:
    """On the papers' features: 36 × 2048, or 50 × 4096 for paragraphs."""
    paragraphs = settings.data.source == "stanford"
    shape = (50, 4096, PARAGRAPH_CLASSES - 2) if paragraphs else (36, 2048, CLASSES - 2)
    images = dict.fromkeys(settings.data.train_splits, 1000)
    with tempfile.TemporaryDirectory() as folder:
        facts = DataFacts("", images, *shape, paragraphs=paragraphs)
        dry_run = DryRun(settings, facts, pathlib.Path(folder, "data"), target)
        # A program does not keep its phase alive, and needs it to compile.
        parts = settings.runtime.accumulate
        phases = {name: dry_run.phase(name, parts) for name in settings.phases}
        programs = _programs(dry_run, phases)
    for name in (name for name in names if name in programs):
        yield _row(name, target.compile(programs[name]), settings.data.max_words + 1, keep)


def count_backbone(name: str, target: Target, keep: pathlib.Path | None = None) -> dict[str, Any]:
    """One device's batch of photographs. The weights are downloaded, for their shapes."""
    spec = FeatureSpec.of(name)
    weights = layers.with_kernels_in(target.precision("auto"), extractor.load_weights(spec))
    canvas = extractor.Extractor(spec).canvas(Image.new("RGB", (640, 480)))
    canvases = np.stack([canvas.pixels] * extractor.photos_for_a_device(spec, "gpu"))
    arguments = jax.tree.map(lambda x: x[None], (weights, canvases))
    function = devices.Parallel(functools.partial(extractor.regions_of, spec))
    return _row("extract", target.compile(devices.Program(function, arguments)), 1, keep)


def _row(
    name: str, compiled: jax.stages.Compiled, steps: int, keep: pathlib.Path | None
) -> dict[str, Any]:
    counts = Counts(hlo := compiled.as_text() or "")
    if keep:
        (keep / f"{name}.hlo").write_text(hlo)
    return {
        "program": name,
        "memory_bytes": devices.memory_of(compiled),
        "kernels": counts.kernels(counts.entry),
        "weights_rewritten": counts.weights_rewritten(counts.entry),
        "traffic_bytes": counts.traffic(counts.entry, steps),
    }


def _show(title: str, row: dict[str, Any]) -> None:
    outside, *inside = row["kernels"]
    print(
        f"{title:20} {row['program']:17} {row['memory_bytes'] / 2**30:5.2f} GiB"
        f"  {row['traffic_bytes'] / 1e9:5.1f} GB read and written"
        f"  kernels: {outside} outside the loops, {inside} in a pass through each"
        f"; {row['weights_rewritten']} of those rewrite a weight",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compiler", description=__doc__)
    parser.add_argument("configs", nargs="*", metavar="CONFIG")
    parser.add_argument("--backbones", nargs="+", default=[], metavar="NAME")
    parser.add_argument("--target", choices=TARGETS, default="h100")
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--keep", type=pathlib.Path, metavar="FOLDER", help="for the HLO")
    options = parser.parse_args()
    process.load_gpu_compiler()
    target = TARGETS[options.target]
    for config in options.configs:
        for row in count(Settings.of(load_config(config)), target, options.programs, options.keep):
            _show(config, row)
        jax.clear_caches()
    for name in options.backbones:
        _show(name, count_backbone(name, target, options.keep))


if __name__ == "__main__":
    main()
