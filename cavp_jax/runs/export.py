"""A run as a small folder that is ready to share, or to upload to the Hugging Face Hub."""

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict
from tabulate import tabulate

from cavp_jax import files
from cavp_jax.config import stored_config
from cavp_jax.errors import UserError
from cavp_jax.metrics.official import decoding_note, score_cells
from cavp_jax.models.build import count_parameters, variable_shapes
from cavp_jax.runs.run import WEIGHTS, Run
from cavp_jax.settings import DEFAULTS

_CARD = """\
---
library_name: cavp-jax
pipeline_tag: image-to-text
tags: [image-captioning, jax]
---

# An image captioner made with cavp-jax

```python
from cavp_jax import Captioner

for found in Captioner.load("OWNER/NAME").describe("photos/"):
    print(found.path, found.sentence)
```

{facts}

## Scores

{scores}

## Data and licence

Not stated. Whoever shares this model should say here what it was trained on, and on what terms.

## Limits

It may name things that are not there, and it repeats its training captions' biases. Its captions
are no substitute for alt text that a person has checked.
"""


def export(run: Run, out: files.PathLike, which: str | None = None, dtype: str = "float32") -> None:
    """One set of weights, and no path of this machine. `dtype` is that of the stored parameters."""
    arrays, phase = flatten_dict(run.variables(which), sep="/"), run.phase_of(which)
    for name, array in arrays.items():
        if name.startswith("params/") and np.abs(array).max() > np.finfo(dtype).max:
            raise UserError(f"{run.folder} has weights too large for {dtype}. Leave out --dtype.")
        arrays[name] = np.array(array, dtype if name.startswith("params/") else None, order="C")
    runtime = DEFAULTS["runtime"] | {"precision": run.settings.runtime.precision}
    config = stored_config(run.config, {"data.dir": "", "init_from": "", "runtime": runtime})
    data = run.manifest["data"]
    facts = {"features": run.features, "data": data and data | {"dir": "data"}}
    with files.new_folder(out) as folder:
        Run.create(folder, config, run.vocabulary, run.style, exported=True, weights=phase, **facts)
        files.write_bytes(folder / WEIGHTS, safetensors.numpy.save(arrays))
        card = _CARD.format(
            facts=_facts(run), scores=_scores(run, None if which == "last" else phase)
        )
        files.write_bytes(folder / "README.md", card.encode())


def _facts(run: Run) -> str:
    parameters = count_parameters(variable_shapes(run.model, run.features["width"]))
    source, data = run.features.get("source"), run.manifest["data"]
    facts = [
        f"Model: `{run.settings.model.name}`{' with CAAG' * run.settings.caag.enabled}, "
        f"{parameters:,} parameters, {len(run.vocabulary) - 2:,} {run.vocabulary.units}",
        f"Features: {source['regions']} regions from `{source['backbone']}`"
        if source
        else f"Features: {run.features['width']} wide, from files. It cannot take photographs",
    ]
    if data:
        facts.append(f"Training images: {data['splits']['train']['images']:,}")
    return "\n".join(f"- {fact}" for fact in facts)


def _scores(run: Run, phase: str | None) -> str:
    records = {split: phase and run.scored("scores", phase, split) for split in ("val", "test")}
    known = {split: record for split, record in records.items() if record and record["scores"]}
    if not known:
        return "These weights have not been scored."
    header, *rows = score_cells({split: record["scores"] for split, record in known.items()})
    first = next(iter(known.values()))
    note = decoding_note(first["decode"], first.get("units", "words"))
    return f"{tabulate(rows, header, 'github', disable_numparse=True)}\n\n{note}"
