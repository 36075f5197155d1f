"""95% intervals for the difference of two systems' mean scores."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import stats

Scores = Float[np.ndarray, "seeds images"]


class Difference(NamedTuple):
    """A difference of mean scores, with the ends of its interval."""

    mean: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        if self.low > 0:
            return "better"
        return "worse" if self.high < 0 else "unclear"


def difference(first: Scores, second: Scores) -> Difference:
    """Returns the first's mean minus the second's.

    The interval covers the seeds as well as the images if each side has two seeds or more.
    """
    differences = first.mean(axis=0) - second.mean(axis=0)
    has_seeds = min(len(first), len(second)) > 1
    low, high = over_seeds_and_images(first, second) if has_seeds else over_images(differences)
    return Difference(float(differences.mean()), low, high)


def over_images(
    differences: Float[np.ndarray, " images"], draws: int = 10_000
) -> tuple[float, float]:
    """Returns the percentile bootstrap interval of the paired differences' mean."""
    random = np.random.RandomState(0)
    count = len(differences)
    means = [differences[random.randint(count, size=count)].mean() for _ in range(draws)]
    low, high = np.percentile(means, [2.5, 97.5])
    return float(low), float(high)


def over_seeds_and_images(first: Scores, second: Scores) -> tuple[float, float]:
    """Returns an interval that holds for other seeds and other images of the same kind.

    The variance of the difference has a part from the images and a part from each side's seeds. A
    few seeds estimate theirs poorly, so the interval is Student's, with Satterthwaite's degrees of
    freedom. Each seed's luck on single images is in two of the parts, which errs on the wide side.
    """
    differences = first.mean(axis=0) - second.mean(axis=0)
    samples = differences, first.mean(axis=1), second.mean(axis=1)
    variances = np.array([sample.var(ddof=1) / len(sample) for sample in samples])
    freedoms = np.array([len(sample) - 1 for sample in samples])
    half_width = 0.0
    if variances.sum():
        freedom = variances.sum() ** 2 / (variances**2 / freedoms).sum()
        half_width = stats.t.ppf(0.975, freedom) * np.sqrt(variances.sum())
    return float(differences.mean() - half_width), float(differences.mean() + half_width)
