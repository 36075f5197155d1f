"""A run's stored scores, and whether they are stale."""

import json
import logging
from typing import TYPE_CHECKING, Any

from cavp_jax import plugins
from cavp_jax.data.corpus import Indices
from cavp_jax.data.dataset import Split
from cavp_jax.metrics import official
from cavp_jax.runs import migrations
from cavp_jax.runtime import devices

if TYPE_CHECKING:
    from cavp_jax.runs.run import Run

Record = dict[str, Any]


def read(run: "Run", phase: str, split: str) -> Record | None:
    """Returns the record in scores/, if it is of the run's present weights and decoding.

    The record's `captions` are those that were scored, by image, or None if their file is gone.
    """
    path = run.folder / "scores" / f"{phase}_{split}.json"
    if phase not in run.best or not path.exists():
        return None
    content = path.read_bytes()
    captions = run.folder / "captions" / path.name
    results = captions.read_bytes() if captions.exists() else None
    try:
        record = migrations.upgrade_scores(json.loads(content))
        texts = results and [result["caption"] for result in json.loads(results)]
        record["captions"] = texts and dict(zip(record["images"], texts, strict=False))
    except (ValueError, LookupError, TypeError):
        logging.getLogger(__name__).warning(f"{path} or {captions} is damaged, and is not used.")
        return None
    saved = run.best[phase].latest(with_arrays=False)
    is_current = (
        saved is not None
        and record["step"] == saved.number
        and record["weights"] in (None, run.weights_id(phase))
        and _as_json(record["decode"]) == _as_json(run.settings.decode.to_dict())
        and migrations.scores_stand(record, run, split)
    )
    return record if is_current else None


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value))


def needs_scoring(record: Record | None, run: "Run", split: Split, images: Indices) -> bool:
    """Returns whether scoring these images here and now could change a record that `read` gave."""
    if not record or not record["captions"]:
        return True
    keys = list(split.references)
    evaluation = run.settings.evaluation
    return (
        record["images"] != [keys[index] for index in images]
        or record["metrics"] != list(evaluation.metrics)
        or record["tokenizer"] != evaluation.tokenizer
        or record["precision"] not in (None, devices.precision(run.settings.runtime.precision))
        or record["plugins"] not in (None, plugin_digests(run))
        or record["missing"].keys() != unavailable(record, run, split).keys()
    )


def unavailable(record: Record, run: "Run", split: Split) -> dict[str, str]:
    """Returns those of a record's missing metrics that cannot be computed here, and why."""
    firsts = [texts[0] for texts in split.references.values()]
    return official.unavailable(list(record["missing"]), firsts, run.settings.evaluation.tokenizer)


def plugin_digests(run: "Run") -> dict[str, str]:
    """Returns the digests of the code that made the run's captions, and that scores them."""
    metrics = [name for name in run.settings.evaluation.metrics if "." in name]
    return run.manifest["plugins"] | {name: plugins.source_digest(name) for name in metrics}
