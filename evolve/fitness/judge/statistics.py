"""The interval of a median, and the winner of a duel and its gain."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median


@dataclass(frozen=True)
class Sample:
    time_us: float
    launch_us: float


Calls = Sequence[Sequence[Sample]]  # by shape


def median_interval(values: Sequence[float], confidence: float) -> tuple[float, float]:
    """From order statistics, so it assumes nothing about the distribution."""
    ordered, count = sorted(values), len(values)
    rank, tail = 0, 0.5**count
    while (tail := tail + math.comb(count, rank + 1) * 0.5**count) <= (1 - confidence) / 2:
        rank += 1
    return ordered[rank], ordered[-1 - rank]


def wins(ours: Calls, theirs: Calls, weights: Sequence[float], margin: float) -> bool:
    """Whether we are faster by more than `margin`."""
    return median_interval(_ratios(ours, theirs, weights), 0.99)[1] < 1 - margin


def speedup(ours: Calls, theirs: Calls, weights: Sequence[float], audited_us: float) -> float:
    """The lower of two estimates. Noise can part two medians, and a false clock can sway the pairs."""
    their_us = fmean([median(one.time_us for one in calls) for calls in theirs], weights)
    return min(their_us / audited_us, median(_ratios(theirs, ours, weights)))


def _ratios(above: Calls, below: Calls, weights: Sequence[float]) -> list[float]:
    """Of their times. Neighbouring calls are paired, to cancel drift."""

    def rounds(by_shape: Calls) -> list[float]:
        return [fmean([one.time_us for one in calls], weights) for calls in zip(*by_shape, strict=False)]

    return [a / b for a, b in zip(rounds(above), rounds(below), strict=True)]
