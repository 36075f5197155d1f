"""95% intervals for the difference of two systems' mean scores."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Scores = Float[np.ndarray, "seeds images"]
FEWEST_IMAGES = 5  # On which two systems' scores must differ, for their spread to be estimated.


class Difference(NamedTuple):
    """A difference of mean scores. The ends of its interval are infinite if the data gives none."""

    mean: float
    low: float = -math.inf
    high: float = math.inf

    @property
    def has_interval(self) -> bool:
        return math.isfinite(self.high - self.low)

    @property
    def verdict(self) -> str:
        if self.low > 0:
            return "better"
        return "worse" if self.high < 0 else "unclear"


def difference(first: Scores, second: Scores) -> Difference:
    """Returns the first's mean minus the second's, with Student's interval for paired scores.

    The variance has a part from the images, and a part from each side that has several seeds. The
    parts' degrees of freedom are joined by Satterthwaite's rule. Each seed's luck on single images
    is in two of the parts, which errs on the wide side.
    """
    differences = first.mean(axis=0) - second.mean(axis=0)
    mean = float(differences.mean())
    if np.count_nonzero(differences) < FEWEST_IMAGES:
        return Difference(mean)
    samples = [differences, *(side.mean(axis=1) for side in (first, second) if len(side) > 1)]
    variances = np.array([sample.var(ddof=1) / len(sample) for sample in samples])
    if not variances.any():
        return Difference(mean, mean, mean)
    variances[0] *= _allowance_for_skew(differences) ** 2
    freedoms = np.array([len(sample) - 1 for sample in samples])
    freedom = 1 / ((variances / variances.sum()) ** 2 / freedoms).sum()
    half_width = _quantile(freedom) * math.sqrt(variances.sum())
    return Difference(mean, mean - half_width, mean + half_width)


def _quantile(freedom: float) -> float:
    """Returns the point that Student's distribution exceeds with a probability of 2.5%."""
    from scipy import special  # It is slow to import, and training needs none of it.

    return float(special.stdtrit(freedom, 0.975))


def _allowance_for_skew(values: Float[np.ndarray, " images"]) -> float:
    """Returns the factor by which Student's interval is too narrow for a skewed sample.

    A few images score far above the rest, and a small sample often misses them. The factor is the
    skewness term in the Edgeworth expansion of a two-sided interval. It tends to 1 as 1 / images.
    """
    count, deviation = len(values), values.std(ddof=1)
    if not deviation:
        return 1.0
    cubes = ((values - values.mean()) / deviation) ** 3
    skewness = cubes.sum() * count / ((count - 1) * (count - 2))
    t = _quantile(count - 1)
    return 1 + skewness**2 * (t**4 + 2 * t**2 - 3) / (18 * count)
