"""The interval of a median, and the winner of a duel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean


@dataclass(frozen=True)
class Sample:
    time_us: float
    launch_us: float


def median_interval(values: Sequence[float], confidence: float) -> tuple[float, float]:
    """From order statistics, so it assumes nothing about the distribution."""
    ordered, count = sorted(values), len(values)
    rank, tail = 0, 0.5**count
    while (tail := tail + math.comb(count, rank + 1) * 0.5**count) <= (1 - confidence) / 2:
        rank += 1
    return ordered[rank], ordered[-1 - rank]


def wins(
    ours: Sequence[Sequence[Sample]],
    theirs: Sequence[Sequence[Sample]],
    weights: Sequence[float],
    margin: float,
) -> bool:
    """Whether we are faster by more than `margin`. Neighbouring calls are paired, to cancel drift."""

    def rounds(by_shape: Sequence[Sequence[Sample]]) -> list[float]:
        return [fmean([one.time_us for one in calls], weights) for calls in zip(*by_shape, strict=False)]

    ratios = [a / b for a, b in zip(rounds(ours), rounds(theirs), strict=True)]
    return median_interval(ratios, 0.99)[1] < 1 - margin
