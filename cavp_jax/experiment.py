"""The main job: train, score, and write the run's report."""

from typing import Any

from ml_collections import ConfigDict

from cavp_jax import files, hosts
from cavp_jax.report.overview import overview
from cavp_jax.runs.run import Run
from cavp_jax.training.loop import OnLog
from cavp_jax.training.pipeline import train_and_score


def train_and_evaluate(
    config: ConfigDict, workdir: files.PathLike, on_log: OnLog | None = None
) -> dict[str, Any]:
    """Trains, or resumes, and scores the best weights of each phase.

    Args:
        on_log: Called with each row of metrics.jsonl as it is written, on the first host.

    Returns:
        The official scores by phase and split: `result["scst"]["test"]["CIDEr"]`. With several
        hosts, the first has them.
    """
    results = train_and_score(config, workdir, on_log)
    run = Run(workdir)
    hosts.on_leader(lambda: files.write_bytes(run.folder / "report.html", overview(run)))
    return results
