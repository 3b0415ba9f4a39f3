"""A verdict beside the seed's: its gain, and whether it can win. Every layer must agree on those."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from evolve.records import Bench, Shape, Timing, Verdict

# Two processes that run the same kernel differ by up to this share, which no number of calls averages out.
MARGIN = {"cuda": 0.01, "cpu": 0.03}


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


def weighted_mean(values: Sequence[float], shapes: Sequence[Shape]) -> float:
    return fmean(values, [shape.weight for shape in shapes])


def gain_over(seed: Sequence[Timing], best: Sequence[Timing], bench: Bench) -> Gain:
    """The interval sets each end of one's 95% interval against the far end of the other's."""

    def mean(timings: Sequence[Timing], measure: str) -> float:
        return weighted_mean([getattr(one, measure) for one in timings], bench.shapes)

    interval = mean(seed, "low_us") / mean(best, "high_us"), mean(seed, "high_us") / mean(best, "low_us")
    return Gain(
        mean(seed, "time_us") / mean(best, "time_us"),
        (1.0, 1.0) if best is seed else interval,
        mean(seed, "time_us"),
        tuple(one.time_us for one in seed),
    )


def costliest_shape(verdict: Verdict, bench: Bench) -> int:
    """The number of the timed shape that takes the most of its time."""
    costs = [one.time_us * shape.weight for one, shape in zip(verdict.timings, bench.shapes, strict=True)]
    return costs.index(max(costs))


def too_slow(verdict: Verdict, max_slowdown: float) -> Timing | None:
    """The shape at which it trails the seed most, if that is beyond the limit."""
    behind = (one for one in verdict.timings if (one.slowdown or 0) > max_slowdown)
    return max(behind, key=lambda one: one.slowdown or 0, default=None)


def machine_of(bench: Bench) -> tuple[str, str, int]:
    """The device, the architecture and the number of SMs that its kernels may rely on."""
    architecture = bench.facts.get("architecture") or bench.facts.get("vector instructions", "")
    return bench.device, architecture, int(bench.facts.get("SMs", 0))


def can_win(verdict: Verdict, max_slowdown: float) -> bool:
    """The limit may have been tightened since it was confirmed."""
    return verdict.confirmed and not too_slow(verdict, max_slowdown)
