"""A run's final captions and scores, kept in its folder."""

import contextlib
import logging
from typing import Any

from cavp_jax import files, plugins
from cavp_jax.data.corpus import Indices
from cavp_jax.data.dataset import Dataset, Split
from cavp_jax.inference import evaluate
from cavp_jax.inference.evaluate import Decoded, SplitDecoder, results_list, score_split, spell
from cavp_jax.inference.make_decoder import make_decoder
from cavp_jax.inference.ranking import Ranker
from cavp_jax.metrics import official
from cavp_jax.metrics.java import Meteor
from cavp_jax.models.build import count_parameters, variable_shapes
from cavp_jax.runs import seen
from cavp_jax.runs.logs import read_metrics
from cavp_jax.runs.run import Run
from cavp_jax.runtime import devices, hosts

log = logging.getLogger(__name__)


def score_run(run: Run, dataset: Dataset) -> dict[str, dict[str, dict[str, float]]]:
    """Returns the leader's scores by phase and split, computing those that are absent or stale."""
    results: dict[str, Any] = {}
    missing: dict[str, str] = {}
    names = [name for name in run.settings.evaluation.splits if name in dataset.manifest["splits"]]
    phases = [phase for phase, best in run.best.items() if best.numbers()]
    with contextlib.closing(Meteor()) as meteor:
        for name in names:
            split = dataset.split(name, max_regions=run.settings.data.max_regions)
            images = seen.held_out([run], dataset, name)
            for phase in phases if len(images) else ():
                if record := _up_to_date_record(run, phase, split, images, meteor):
                    results.setdefault(phase, {})[name] = record["scores"]
                    # `train` has named the unavailable metrics at its start.
                    foretold = _unavailable(list(record["missing"]), run, split)
                    missing = {k: why for k, why in record["missing"].items() if k not in foretold}
    official.warn_missing(missing)
    return results


def _up_to_date_record(
    run: Run, phase: str, split: Split, images: Indices, meteor: Meteor
) -> dict[str, Any] | None:
    """Returns a phase's record for a split, on the leader. All hosts decode, if it is stale."""
    (name,) = split.names
    variables = run.variables(phase)  # First, as only reading them shows if they are damaged.
    record = run.scores(phase, name)
    if any(hosts.gather_objects(_is_stale(record, run, split, images))):
        log.info("Scoring %s on %s", phase, name)
        ranker = Ranker.of(run, run.settings.decode)
        decoder = make_decoder(run.settings.decode, run.vocabulary, run.limits)
        program = SplitDecoder.of(run.decoding_model(phase), decoder, run.settings)
        decoded = program(devices.replicate(variables), split, ranker)
        return hosts.on_leader(lambda: _score(run, phase, split, images, decoded, meteor))
    return record if hosts.is_leader() else None


def _plugin_digests(run: Run) -> dict[str, str]:
    """Returns the digests of the code that made the run's captions, and that scores them."""
    metrics = [name for name in run.settings.evaluation.metrics if "." in name]
    return run.manifest["plugins"] | {name: plugins.source_digest(name) for name in metrics}


def _is_stale(record: dict[str, Any] | None, run: Run, split: Split, images: Indices) -> bool:
    """Returns whether scoring again could change a record that `run.scores` has passed."""
    keys = list(split.references)
    if (
        not record
        or not record["captions"]
        or record["images"] != [keys[index] for index in images]
    ):
        return True
    precision = devices.precision(run.settings.runtime.precision)
    return (
        record["metrics"] != list(run.settings.evaluation.metrics)
        or record["tokenizer"] != run.settings.evaluation.tokenizer
        or record["precision"] not in (None, precision)
        or record["plugins"] not in (None, _plugin_digests(run))
        or record["missing"].keys() != _unavailable(list(record["missing"]), run, split).keys()
    )


def _unavailable(metrics: list[str], run: Run, split: Split) -> dict[str, str]:
    references = [texts[0] for texts in split.references.values()]
    return official.unavailable(metrics, references, run.settings.evaluation.tokenizer)


def _score(
    run: Run, phase: str, split: Split, images: Indices, decoded: Decoded, meteor: Meteor
) -> dict[str, Any]:
    """Scores the captions of `images`, and writes them and their record into the run's folder."""
    settings = run.settings
    captions = spell(decoded, split, run.vocabulary, images)
    scores = score_split(
        captions, split, settings.evaluation.metrics, meteor, settings.evaluation.tokenizer
    )
    rows = [row for row in read_metrics(run.folder) if row["phase"] == phase]
    saved = run.best[phase].latest(with_arrays=False)
    assert saved
    record = {
        "step": saved.number,
        "weights": run.weights_id(phase),
        "decode": settings.decode.to_dict(),
        "precision": devices.precision(settings.runtime.precision),
        "plugins": _plugin_digests(run),
        "metrics": list(settings.evaluation.metrics),
        "tokenizer": settings.evaluation.tokenizer,
        "scores": scores.overall,
        "bleu_counts": scores.bleu_counts,
        "missing": scores.missing,
        "units": scores.units,
        "cost": {
            "parameters": count_parameters(variable_shapes(run.model, run.features["width"])),
            "train_hours": max((row.get("seconds", 0) for row in rows), default=0) / 3600,
            "test_ms": 1000 * decoded.seconds_per_image,
        },
        "hardware": devices.describe(),
        "seen": len(split) - len(images),
        "images": list(captions),
        "doubtful": evaluate.doubtful(decoded, split, images, settings.decode.least_fit),
        "per_image": scores.per_image,
    }
    path = run.folder / "scores" / f"{phase}_{split.names[0]}.json"
    path.unlink(missing_ok=True)  # Or a kill could leave the old record beside the new captions.
    files.write_json(
        run.folder / "captions" / path.name, results_list(captions, record["doubtful"])
    )
    files.write_json(path, record)
    return record
