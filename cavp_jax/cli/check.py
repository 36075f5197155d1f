"""Check this machine, and say what a config or a table will take on it.

Give it the flags that you will give `train`. It times a few steps on generated data, and exits
with 1 if something would stop the training. With no --config it checks the machine alone.
"""

import argparse
from collections.abc import Iterator
from typing import Any

from cavp_jax.cli import common, process, request
from cavp_jax.errors import UserError


def arguments(parser: argparse.ArgumentParser) -> None:
    request.add_arguments(parser)
    parser.add_argument(
        "--target",
        metavar="NAME",
        help="give the memory on a GPU that is not here: t4, l4, a100 or h100",
    )
    common.add_json(parser)


def run(options: argparse.Namespace) -> None:
    from cavp_jax.estimate.accelerators import find_target
    from cavp_jax.estimate.cost import check
    from cavp_jax.runtime import hosts

    names = "data target download mirror no_checksums seeds sweep overrides".split()
    if not options.config and any(getattr(options, name) for name in names):
        raise UserError("With no --config, `check` takes only --workdir and --json.")
    target = find_target(options.target) if options.target else None
    if target:
        process.load_gpu_compiler()
    plan = request.make_plan(options, download=True) if options.config else None
    workdir = plan.folder if plan else options.workdir or "runs"
    with hosts.failing_together():
        report = check(plan, workdir, process.forget_programs, target)
    if options.json:
        common.print_json(report)
    else:
        print(*_machine_lines(report), *_run_lines(report), sep="\n")
        for warning in report["warnings"]:
            print(f"warning: {warning}")
    if report["problems"]:
        raise UserError("\n".join(report["problems"]))


def _machine_lines(report: dict[str, Any]) -> Iterator[str]:
    """Yields the lines on the software, the devices and the run folder."""
    from cavp_jax.files import readable_size

    machine = report["machine"]
    workdir = report["workdir"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    writable = "is writable" if workdir["takes_a_checkpoint"] else "CANNOT hold a checkpoint"
    free = f", {readable_size(workdir['free_bytes'])} free" if workdir["free_bytes"] else ""
    yield f"Software    {versions}"
    yield f"Devices     {machine['devices']}, {readable_size(machine['device_memory_bytes'])} each"
    yield f"Java        {machine['java'] or 'not installed, so there will be no METEOR'}"
    yield f"Run folder  {workdir['path']} {writable}{free}"
    if target := report.get("target"):
        yield f"Target      {target['device']}; JAX gets {readable_size(target['memory_bytes'])}"


def _run_lines(report: dict[str, Any]) -> Iterator[str]:
    """Yields the table of phases and downloads, and their totals."""
    from cavp_jax.estimate.downloads import DOWNLOAD_BYTES_A_SECOND
    from cavp_jax.files import readable_size

    if not report["runs"]:
        return
    cells = [["Run", "Phase", "Steps", "ms a step", "Device memory", "Hours"]]
    for run in report["runs"]:
        for name, phase in run["phases"].items():
            steps = f"{phase['steps']:,}" if phase["steps"] else "shared"
            pace = hours = "-"
            if phase["hours"] is not None:
                pace = f"{1000 * phase['step_seconds']:,.0f}"
                hours = f"{phase['hours']:,.2f}"
            memory = readable_size(phase["memory_bytes"])
            cells.append([run["name"], name, steps, pace, memory, hours])
    for data in report["downloads"]:
        for stage in ("download", "extraction"):
            hours = "-" if data[f"{stage}_hours"] is None else f"{data[f'{stage}_hours']:,.2f}"
            cells.append([data["path"], stage, "-", "-", "-", hours])
    total = report["total"]
    yield ""
    yield common.aligned(cells)
    runs = "1 run" if total["runs"] == 1 else f"{total['runs']} runs"
    time = "" if total["hours"] is None else f"about {total['hours']:,.2f} hours, "
    yield (
        f"\nIn all: {runs}, {total['steps']:,} steps, {time}"
        f"and {readable_size(total['disk_bytes'])} for checkpoints."
    )
    if total["download_bytes"]:
        yield (
            f"The data takes {readable_size(total['download_bytes'])} more. Its download is "
            f"reckoned at {readable_size(DOWNLOAD_BYTES_A_SECOND)} a second."
        )
