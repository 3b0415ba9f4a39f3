"""Estimates with their 95% intervals. SciPy is slow to load, so it is imported only when it is needed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% confidence interval."""

    value: float
    low: float
    high: float


def share(hits: int, count: int) -> Estimate | None:
    """Return a proportion with Wilson's interval, or None if there are no samples."""
    from scipy.stats import binomtest  # type: ignore[import-untyped]

    if not count:
        return None
    low, high = binomtest(hits, count).proportion_ci(method="wilson")
    return Estimate(hits / count, float(low), float(high))


def mean(values: Sequence[float]) -> Estimate:
    """Return the mean of two or more values, with Student's interval."""
    from scipy.special import stdtrit  # type: ignore[import-untyped]

    middle, quantile = fmean(values), float(stdtrit(len(values) - 1, 0.975))
    half = quantile * stdev(values) / math.sqrt(len(values))
    return Estimate(middle, middle - half, middle + half)


def geometric_mean(ratios: Sequence[float]) -> Estimate:
    """Return the geometric mean, with Student's interval for the logarithms."""
    logs = mean([math.log(ratio) for ratio in ratios])
    return Estimate(math.exp(logs.value), math.exp(logs.low), math.exp(logs.high))
