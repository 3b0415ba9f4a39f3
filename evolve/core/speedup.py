"""A verdict beside the seed's: its gain, and whether it can win. Every layer must agree on those."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from evolve.core.records import Bench, Shape, Timing, UnlistedShape, Verdict
from evolve.core.units import format_time

# Two processes that run the same kernel differ by up to this share, which no number of calls averages out.
MARGIN = {"cuda": 0.01, "cpu": 0.03}
_ROOM_AT_UNLISTED_SIZES = 1.5  # times the limit on the slowdown at a listed shape


@dataclass(frozen=True)
class Gain:
    ratio: float
    interval: tuple[float, float]
    seed_us: float
    seed_times_us: tuple[float, ...]  # by shape

    @property
    def within_noise(self) -> bool:
        return self.interval[0] <= 1 <= self.interval[1]

    def with_margin(self, bench: Bench) -> "Gain":
        """For telling whether a small gain is one at all."""
        (low, high), slack = self.interval, 1 + MARGIN[bench.device]
        return replace(self, interval=(low / slack, high * slack))


def timed_shapes(bench: Bench) -> list[Shape | UnlistedShape]:
    return [*bench.shapes, *bench.unlisted]


def weighted_mean(values: Sequence[float], shapes: Sequence[Shape | UnlistedShape]) -> float:
    return fmean(values, [shape.weight for shape in shapes])


def gain_over(before: str, theirs: Verdict | None, ours: Verdict, bench: Bench) -> Gain | None:
    """Return a kernel's gain over the one called `before`, whose verdict is `theirs`.

    It comes from calls that were interleaved with each other if there were any, and else by way of eager's.
    """
    if not ours.timings or not ours.time_us or ours.unsettled_us:
        return None
    if ours.seed == before:
        timings = ours.seed_timings
    elif theirs and theirs.timings and not theirs.unsettled_us:
        pairs = zip(
            theirs.timings + theirs.unlisted_timings, ours.timings + ours.unlisted_timings, strict=True
        )
        timings = tuple(as_beside(*pair) for pair in pairs)
    else:
        return None
    times_us = tuple(timing.time_us for timing in timings[: len(bench.shapes)])
    if paired := next((gain for gain in ours.gains if gain.kernel == before), None):
        return Gain(paired.ratio, (paired.low, paired.high), paired.ratio * ours.time_us, times_us)

    def mean(timings: Sequence[Timing], measure: str) -> float:
        return weighted_mean(
            [getattr(timing, measure) for timing in timings], timed_shapes(bench)[: len(timings)]
        )

    # Each end of one's 95% interval is set against the far end of the other's.
    own = ours.timings + ours.unlisted_timings
    interval = mean(timings, "low_us") / mean(own, "high_us"), mean(timings, "high_us") / mean(own, "low_us")
    before_us = mean(timings, "time_us")
    return Gain(
        before_us / mean(own, "time_us"), (1.0, 1.0) if theirs is ours else interval, before_us, times_us
    )


def as_beside(timing: Timing, other: Timing) -> Timing:
    """Return a timing as it would have been beside another. Eager, which ran beside each, shows the drift."""
    drift = other.eager_us / timing.eager_us if timing.eager_us and other.eager_us else 1
    times = {name: getattr(timing, name) * drift for name in ("time_us", "low_us", "high_us")}
    return replace(timing, **times)


def costliest_shape(verdict: Verdict, bench: Bench) -> int:
    """The number of the timed shape that takes the most of its time."""
    costs = [one.time_us * shape.weight for one, shape in zip(verdict.timings, bench.shapes, strict=True)]
    return costs.index(max(costs))


def why_barred(verdict: Verdict, max_slowdown: float) -> str | None:
    """Return what keeps a correct kernel from winning however fast it is, if anything."""
    limits = (
        (verdict.timings, max_slowdown),
        (verdict.unlisted_timings, _ROOM_AT_UNLISTED_SIZES * max_slowdown),
    )
    for timings, limit in limits:
        worst = max(timings, key=lambda timing: timing.slowdown or 0, default=None)
        if worst and (worst.slowdown or 0) > limit:
            slowdown = f"{worst.slowdown:.2f} times the seed's time"
            return f"at {worst.shape} it takes {slowdown}, and the limit is {limit:.3g}"
    return verdict.gaps


def why_unsettled(verdict: Verdict) -> str | None:
    if not verdict.unsettled_us:
        return None
    workers, judges = format_time(verdict.unsettled_us), format_time(verdict.time_us)
    return f"its time is unsettled: {workers} by its worker's clock and {judges} by the judge's"


def machine_of(bench: Bench) -> tuple[str, str, int]:
    """The device, the architecture and the number of SMs that its kernels may rely on."""
    architecture = bench.facts.get("architecture") or bench.facts.get("vector instructions", "")
    return bench.device, architecture, int(bench.facts.get("SMs", 0))


def can_win(verdict: Verdict, max_slowdown: float) -> bool:
    """The limit may have been tightened since it was confirmed."""
    return verdict.confirmed and not why_barred(verdict, max_slowdown)


def takes_lead(verdict: Verdict, elite_us: float, max_slowdown: float) -> bool:
    """Return whether a kernel with this verdict replaces an elite of that time, on an island or overall."""
    return can_win(verdict, max_slowdown) and (verdict.time_us or math.inf) < elite_us
