"""Computes a kernel's gain over another, and whether it can win. Every layer must agree on these."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from evolve.core.records import Bench, Shape, Timing, UnlistedShape, Verdict
from evolve.core.units import format_time

# Two processes that run the same kernel differ by up to this share, which no number of calls averages out.
MARGIN = {"cuda": 0.01, "cpu": 0.03}
_UNLISTED_SLOWDOWN_FACTOR = 1.5  # times the limit on the slowdown at a listed shape


@dataclass(frozen=True)
class Gain:
    """A speed-up over an earlier kernel, usually the seed, with its 95% interval."""

    ratio: float
    interval: tuple[float, float]
    seed_us: float
    seed_times_us: tuple[float, ...]  # by shape

    @property
    def within_noise(self) -> bool:
        """Whether the interval includes no gain at all."""
        return self.interval[0] <= 1 <= self.interval[1]

    def with_margin(self, bench: Bench) -> "Gain":
        """Return the gain with its interval widened by the noise between processes."""
        (low, high), slack = self.interval, 1 + MARGIN[bench.device]
        return replace(self, interval=(low / slack, high * slack))


def timed_shapes(bench: Bench) -> list[Shape | UnlistedShape]:
    """Return the listed shapes, and then the unlisted ones."""
    return [*bench.shapes, *bench.unlisted]


def weighted_mean(values: Sequence[float], shapes: Sequence[Shape | UnlistedShape]) -> float:
    """Return the mean of one value for each shape, by the shapes' weights."""
    return fmean(values, [shape.weight for shape in shapes])


def gain_over(before: str, theirs: Verdict | None, ours: Verdict, bench: Bench) -> Gain | None:
    """Return a kernel's gain over the one called `before`, whose verdict is `theirs`.

    It comes from a paired timing if there was one, and otherwise from each one's time relative to eager.
    """
    if not ours.timings or not ours.time_us or ours.unsettled_us:
        return None
    if ours.seed == before:
        timings = ours.seed_timings
    elif theirs and theirs.timings and not theirs.unsettled_us:
        pairs = zip(
            theirs.timings + theirs.unlisted_timings, ours.timings + ours.unlisted_timings, strict=True
        )
        timings = tuple(correct_for_drift(*pair) for pair in pairs)
    else:
        return None
    times_us = tuple(timing.time_us for timing in timings[: len(bench.shapes)])
    if paired := next((gain for gain in ours.gains if gain.kernel == before), None):
        return Gain(paired.ratio, (paired.low, paired.high), paired.ratio * ours.time_us, times_us)

    def mean(timings: Sequence[Timing], measure: str) -> float:
        return weighted_mean(
            [getattr(timing, measure) for timing in timings], timed_shapes(bench)[: len(timings)]
        )

    # Each end of one kernel's 95% interval is divided by the opposite end of the other's.
    own = ours.timings + ours.unlisted_timings
    interval = mean(timings, "low_us") / mean(own, "high_us"), mean(timings, "high_us") / mean(own, "low_us")
    before_us = mean(timings, "time_us")
    return Gain(
        before_us / mean(own, "time_us"), (1.0, 1.0) if theirs is ours else interval, before_us, times_us
    )


def correct_for_drift(timing: Timing, other: Timing) -> Timing:
    """Return a timing corrected for the drift between it and another, as eager's time in each shows it."""
    drift = other.eager_us / timing.eager_us if timing.eager_us and other.eager_us else 1
    times = {name: getattr(timing, name) * drift for name in ("time_us", "low_us", "high_us")}
    return replace(timing, **times)


def costliest_shape(verdict: Verdict, bench: Bench) -> int:
    """Return the index of the shape that adds the most to a kernel's weighted time."""
    costs = [
        timing.time_us * shape.weight for timing, shape in zip(verdict.timings, bench.shapes, strict=True)
    ]
    return costs.index(max(costs))


def why_cannot_win(verdict: Verdict, max_slowdown: float) -> str | None:
    """Return what keeps a correct kernel from winning however fast it is, if anything."""
    limits = (
        (verdict.timings, max_slowdown),
        (verdict.unlisted_timings, _UNLISTED_SLOWDOWN_FACTOR * max_slowdown),
    )
    for timings, limit in limits:
        worst = max(timings, key=lambda timing: timing.slowdown or 0, default=None)
        if worst and (worst.slowdown or 0) > limit:
            slowdown = f"{worst.slowdown:.2f} times the seed's time"
            return f"at {worst.shape} it takes {slowdown}, and the limit is {limit:.3g}"
    return verdict.gaps


def why_unsettled(verdict: Verdict) -> str | None:
    """Return why a kernel's time cannot be trusted, if the two clocks disagreed about it."""
    if not verdict.unsettled_us:
        return None
    by_worker, by_judge = format_time(verdict.unsettled_us), format_time(verdict.time_us)
    return f"its time is unsettled: {by_worker} by its worker's clock and {by_judge} by the judge's"


def machine_of(bench: Bench) -> tuple[str, str, int]:
    """Return the device, the architecture and the number of SMs that a bench's kernels may rely on."""
    architecture = bench.facts.get("architecture") or bench.facts.get("vector instructions", "")
    return bench.device, architecture, int(bench.facts.get("SMs", 0))


def can_win(verdict: Verdict, max_slowdown: float) -> bool:
    """Return whether a kernel is confirmed and within `max_slowdown`, which may be tighter by now."""
    return verdict.confirmed and not why_cannot_win(verdict, max_slowdown)


def takes_lead(verdict: Verdict, elite_us: float, max_slowdown: float) -> bool:
    """Return whether a kernel with this verdict replaces an elite of that time, on an island or overall."""
    return can_win(verdict, max_slowdown) and (verdict.time_us or math.inf) < elite_us
