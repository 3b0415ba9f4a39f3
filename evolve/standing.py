"""A verdict beside the seed's: its gain, and whether it can win. Every layer must agree on those."""

from dataclasses import dataclass
from statistics import fmean

from evolve.records import Bench, Timing, Verdict


@dataclass(frozen=True)
class Gain:
    ratio: float
    interval: tuple[float, float]


def gain_over(seed: Verdict, best: Verdict, bench: Bench) -> Gain:
    """The interval sets each end of one's 95% interval against the far end of the other's."""
    assert seed.time_us
    assert best.time_us
    if best is seed:
        return Gain(1.0, (1.0, 1.0))
    weights = [shape.weight for shape in bench.shapes]
    seed_low, best_low = (fmean([timing.low_us for timing in one.timings], weights) for one in (seed, best))
    seed_high, best_high = (
        fmean([timing.high_us for timing in one.timings], weights) for one in (seed, best)
    )
    return Gain(seed.time_us / best.time_us, (seed_low / best_high, seed_high / best_low))


def too_slow(verdict: Verdict, max_slowdown: float) -> Timing | None:
    """The shape at which it trails the seed most, if that is beyond the limit."""
    behind = (one for one in verdict.timings if (one.slowdown or 0) > max_slowdown)
    return max(behind, key=lambda one: one.slowdown or 0, default=None)


def can_win(verdict: Verdict, max_slowdown: float) -> bool:
    """The limit may have been tightened since it was confirmed."""
    return verdict.confirmed and not too_slow(verdict, max_slowdown)
