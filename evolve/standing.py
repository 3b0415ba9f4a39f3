"""A verdict beside the seed's: its gain, and whether it can win. Every layer must agree on those."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from evolve.records import Bench, Timing, Verdict


@dataclass(frozen=True)
class Gain:
    ratio: float
    interval: tuple[float, float]
    seed_us: float
    seed_times_us: tuple[float, ...]  # by shape


def gain_over(seed: Sequence[Timing], best: Sequence[Timing], bench: Bench) -> Gain:
    """The interval sets each end of one's 95% interval against the far end of the other's."""

    def mean(timings: Sequence[Timing], measure: str) -> float:
        return fmean([getattr(one, measure) for one in timings], [shape.weight for shape in bench.shapes])

    interval = mean(seed, "low_us") / mean(best, "high_us"), mean(seed, "high_us") / mean(best, "low_us")
    return Gain(
        mean(seed, "time_us") / mean(best, "time_us"),
        (1.0, 1.0) if best is seed else interval,
        mean(seed, "time_us"),
        tuple(one.time_us for one in seed),
    )


def too_slow(verdict: Verdict, max_slowdown: float) -> Timing | None:
    """The shape at which it trails the seed most, if that is beyond the limit."""
    behind = (one for one in verdict.timings if (one.slowdown or 0) > max_slowdown)
    return max(behind, key=lambda one: one.slowdown or 0, default=None)


def can_win(verdict: Verdict, max_slowdown: float) -> bool:
    """The limit may have been tightened since it was confirmed."""
    return verdict.confirmed and not too_slow(verdict, max_slowdown)
