"""Each problem's score, and KernelBench's metrics over all of them. This module does no I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Literal, Self

from evolve.core.errors import Cause
from evolve.core.records import Stage

THRESHOLDS = (0, 1, 1.5, 2, 3, 5)
RuleStatus = Literal["correct", "rejected", "unsolved"] | Cause


@dataclass(frozen=True)
class RuleResult:
    """The result of judging one solution under one rule."""

    status: RuleStatus
    reason: str | None = None
    stage: Stage | None = None
    time_us: float | None = None
    eager_us: float | None = None
    compiled_us: float | None = None  # None if torch.compile fails, and eager's time is then used
    calls: int = 0  # the number that were timed
    hardware: str | None = None

    def speedup(self, *, over_compiled: bool = False) -> float | None:
        """Return the speed-up over eager or torch.compile, or None unless it is correct and timed."""
        baseline = (over_compiled and self.compiled_us) or self.eager_us
        return baseline / self.time_us if self.status == "correct" and baseline and self.time_us else None


@dataclass(frozen=True)
class Score:
    """One solution's results under both rules."""

    level: int
    id: int
    name: str
    sample: int
    evolve: RuleResult
    kernelbench: RuleResult
    key: str  # a hash of all that the results depend on

    @property
    def passes_kernelbench_only(self) -> bool:
        """Whether it passes KernelBench's rule and fails ours."""
        return self.kernelbench.status == "correct" and self.evolve.status != "correct"


@dataclass(frozen=True)
class SpeedupStats:
    """The speed-ups over one baseline, summed up."""

    geometric_mean: float | None  # of the correct ones
    fast_p: dict[str, float]  # the share of all problems that are correct, and over p times as fast

    @classmethod
    def of(cls, speedups: Sequence[float | None]) -> Self:
        """Sum up one speed-up for each problem, with None for a problem that has none."""
        timed = [speedup for speedup in speedups if speedup]
        fast = {f"{p:g}": sum(speedup > p for speedup in timed) / len(speedups) for p in THRESHOLDS}
        return cls(geometric_mean(timed) if timed else None, fast)


@dataclass(frozen=True)
class Totals:
    """The metrics under one rule. Every problem counts, even one that is degenerate or too large."""

    correct_rate: float
    eager: SpeedupStats
    compiled: SpeedupStats
    not_compiled: int  # the timed problems where torch.compile fails, so that eager's time is used

    @classmethod
    def of(cls, results: Sequence[RuleResult]) -> Self:
        """Sum up one result for each problem."""
        return cls(
            sum(result.status == "correct" for result in results) / len(results),
            SpeedupStats.of([result.speedup() for result in results]),
            SpeedupStats.of([result.speedup(over_compiled=True) for result in results]),
            sum(bool(result.speedup()) and not result.compiled_us for result in results),
        )


@dataclass(frozen=True)
class Scoreboard:
    """The result of `evolve kernelbench`."""

    folder: str
    evolve: Totals
    kernelbench: Totals
    only_kernelbench: tuple[str, ...]  # the problems whose solutions pass their rule and fail ours
    problems: tuple[Score, ...]
    waiting: tuple[str, ...]  # the campaigns that have prompts to answer

    @classmethod
    def of(cls, folder: str, scores: Sequence[Score], waiting: Sequence[str]) -> Self:
        """Return the scores with their totals under both rules."""
        return cls(
            folder,
            Totals.of([score.evolve for score in scores]),
            Totals.of([score.kernelbench for score in scores]),
            tuple(f"{score.level}/{score.name}" for score in scores if score.passes_kernelbench_only),
            tuple(scores),
            tuple(waiting),
        )
