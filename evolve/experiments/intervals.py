"""Estimates with their 95% intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

_Z = 1.959964


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def share(hits: int, count: int) -> Estimate | None:
    """Wilson's interval."""
    if not count:
        return None
    middle = (hits + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4) / (count + _Z**2)
    return Estimate(hits / count, max(0, middle - half), min(1, middle + half))


def mean(values: Sequence[float]) -> Estimate:
    """Student's interval, for at least four values."""
    middle, half = fmean(values), _student(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return Estimate(middle, middle - half, middle + half)


def geometric_mean(ratios: Sequence[float]) -> Estimate:
    logs = mean([math.log(ratio) for ratio in ratios])
    return Estimate(math.exp(logs.value), math.exp(logs.low), math.exp(logs.high))


def _student(freedom: int) -> float:
    """Its 97.5% point, by the Cornish-Fisher expansion: within 1% from 3 degrees of freedom on."""
    z = _Z
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return float(sum(term / freedom**power for power, term in enumerate(terms)))
