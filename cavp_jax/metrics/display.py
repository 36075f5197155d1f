"""The name and the scale of each score, wherever a person reads it. JSON keeps the keys."""

import re
from collections.abc import Sequence

import numpy as np

_FIT = re.compile(r"SigLIP(\w*)_cosine")
_COSTS = {
    "parameters": "Parameters (M)",
    "train_hours": "Training (h)",
    "test_ms": "Test (ms/image)",
}
_UNSCALED = ("train_hours", "test_ms", "Words", "Sentences", "Length", "Vocabulary")


def heading(key: str) -> str:
    """Returns a score's name. The fit names its SigLIP, unless that is the first."""
    return _COSTS.get(key) or _FIT.sub(lambda m: f"Fit (SigLIP {m[1]})" if m[1] else "Fit", key)


def number(key: str, value: float, sign: str = "") -> str:
    """Returns a score times 100, as papers have it, and the fit, a count or a cost as it is."""
    if _FIT.search(key):
        return f"{value:{sign}.3f}"
    scale = 1e-6 if key == "parameters" else 1 if key in _UNSCALED or key.endswith("%") else 100
    return f"{scale * value:{sign}.1f}"


def cell(key: str, seeds: Sequence[float | None]) -> str:
    """Returns the mean and deviation of one value from each seed, or - if a seed has none."""
    known = [value for value in seeds if value is not None]
    if len(known) < len(seeds):
        return "-"
    mean = number(key, float(np.mean(known)))
    return f"{mean} ± {number(key, float(np.std(known, ddof=1)))}" if len(known) > 1 else mean
