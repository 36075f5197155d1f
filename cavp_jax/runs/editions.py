"""How a run that began under an earlier release's config resumes with the same command.

Each change to a default or a bundled config starts a new edition (`run.EDITION`), and is listed
here. Changes to `decode` and the like, with which any run may resume, need no entry.
"""

import logging
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from cavp_jax.config import flatten, make_config
from cavp_jax.errors import some
from cavp_jax.runs.run import MANIFEST, Run

# By the edition that brought them: a field, its former value and its new one.
_CHANGES: dict[int, list[tuple[str, Any, Any]]] = {
    2: [
        ("evaluation.validation_beam", 1, 0),
        ("caag.residual", False, True),
        ("scst.draft", "target", "greedy"),
        ("scst.sampler", "random", "beam"),
    ],
}


def as_begun(config: ConfigDict, folder: epath.Path) -> ConfigDict:
    """`config`, with the former values that the run in this folder began with, if there is one."""
    if not (folder / MANIFEST).exists():
        return config
    run = Run(folder)
    stored, asked = dict(flatten(run.config)), dict(flatten(config))
    kept = {
        field: former
        for edition, changes in _CHANGES.items()
        for field, former, new in changes
        if edition > run.edition and (stored.get(field), asked.get(field)) == (former, new)
    }
    if kept:
        values = some((f"{field}={value}" for field, value in kept.items()), len(kept))
        logging.getLogger(__name__).info(f"{folder} keeps what it began with: {values}")
    return make_config(config, kept)
