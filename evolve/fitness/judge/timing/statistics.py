"""Estimates a kernel's time from its calls, and its gain over another from interleaved calls."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import NamedTuple


@dataclass(frozen=True)
class TimedCall:
    """The time of one call, by the worker's stopwatch."""

    time_us: float
    launch_us: float
    group: int = 0  # the calls of a group have inputs of one scale, or of one recorded call
    weight: float = 1.0  # of its group
    scale: float | None = None  # of its inputs, unless they are a recorded call's


class TimingEstimate(NamedTuple):
    """A time or a ratio, with its confidence interval."""

    value: float
    low: float
    high: float


Calls = Sequence[Sequence[TimedCall]]  # by shape


def median_interval(values: Sequence[float], confidence: float) -> tuple[float, float]:
    """Return a confidence interval of the median. It uses order statistics, and assumes no distribution."""
    ordered, count = sorted(values), len(values)
    rank, tail = 0, 0.5**count
    while (tail := tail + math.comb(count, rank + 1) * 0.5**count) <= (1 - confidence) / 2:
        rank += 1
    return ordered[rank], ordered[-1 - rank]


def time_by_group(samples: Sequence[TimedCall]) -> dict[int, float]:
    """Return the typical time of each group of calls."""
    return _typical([sample.time_us for sample in samples], samples)


def mean_time(samples: Sequence[TimedCall], confidence: float = 0.95) -> TimingEstimate:
    """Return the weighted mean of the groups' times. If the values make no difference, that is the median."""
    times, weights = time_by_group(samples), {sample.group: sample.weight for sample in samples}
    mean = fmean(times.values(), [weights[group] for group in times])
    return _estimate(mean, [sample.time_us / times[sample.group] for sample in samples], confidence)


def paired_gain(
    ours: Calls, theirs: Calls, weights: Sequence[float], confidence: float = 0.95
) -> TimingEstimate:
    """Return their time over ours. Neighbouring calls are paired, to cancel drift."""
    gains, costs, residuals = [], [], []
    for our_calls, their_calls, weight in zip(ours, theirs, weights, strict=True):
        ratios = [b.time_us / a.time_us for a, b in zip(our_calls, their_calls, strict=True)]
        typical, times = _typical(ratios, our_calls), time_by_group(our_calls)
        shares = {sample.group: sample.weight * times[sample.group] for sample in our_calls}
        gains.append(fmean(typical.values(), [shares[group] for group in typical]))
        costs.append(weight * mean_time(our_calls).value)
        residuals.append([ratio / typical[call.group] for ratio, call in zip(ratios, our_calls, strict=True)])
    their_costs = [cost * gain for cost, gain in zip(costs, gains, strict=True)]
    by_round = [fmean(calls, their_costs) for calls in zip(*residuals, strict=False)]
    return _estimate(sum(their_costs) / sum(costs), by_round, confidence)


def wins(ours: Calls, theirs: Calls, weights: Sequence[float], margin: float) -> bool:
    """Return whether our calls are faster by more than `margin`, with 99% confidence."""
    return paired_gain(ours, theirs, weights, 0.99).low > 1 / (1 - margin)


def _typical(values: Sequence[float], samples: Sequence[TimedCall]) -> dict[int, float]:
    """Return a value for each group: the median of all, unless the whole group lies on one side of that.

    A group has few calls, so its own median would mistake a busy moment for an effect of the values.
    """
    overall, groups = median(values), dict[int, list[float]]()
    for value, sample in zip(values, samples, strict=True):
        groups.setdefault(sample.group, []).append(value)
    return {group: min(max(overall, min(found)), max(found)) for group, found in groups.items()}


def _estimate(value: float, residuals: Sequence[float], confidence: float) -> TimingEstimate:
    low, high = median_interval(residuals, confidence)
    return TimingEstimate(value, value * min(low, 1), value * max(high, 1))
