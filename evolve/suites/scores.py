"""What became of each problem, and KernelBench's figures over them all. It does no I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Literal, Self

from evolve.core.errors import Cause
from evolve.core.records import Stage

THRESHOLDS = (0, 1, 1.5, 2, 3, 5)
Status = Literal["correct", "rejected", "unsolved"] | Cause


@dataclass(frozen=True)
class Ruling:
    """On one solution, under one rule."""

    status: Status
    reason: str | None = None
    stage: Stage | None = None
    time_us: float | None = None
    eager_us: float | None = None
    compiled_us: float | None = None  # None if torch.compile fails, and then eager stands in for it
    calls: int = 0  # that were timed
    hardware: str | None = None

    def speedup(self, *, over_compiled: bool = False) -> float | None:
        baseline = (over_compiled and self.compiled_us) or self.eager_us
        return baseline / self.time_us if self.status == "correct" and baseline and self.time_us else None


@dataclass(frozen=True)
class Score:
    level: int
    id: int
    name: str
    sample: int
    evolve: Ruling
    kernelbench: Ruling
    key: str  # of all that it depends on

    @property
    def passes_theirs_only(self) -> bool:
        return self.kernelbench.status == "correct" and self.evolve.status != "correct"


@dataclass(frozen=True)
class Speeds:
    geometric_mean: float | None  # of the correct ones
    fast_p: dict[str, float]  # the share of all problems that are correct, and over p times as fast

    @classmethod
    def of(cls, speedups: Sequence[float | None]) -> Self:
        timed = [one for one in speedups if one]
        fast = {f"{p:g}": sum(one > p for one in timed) / len(speedups) for p in THRESHOLDS}
        return cls(geometric_mean(timed) if timed else None, fast)


@dataclass(frozen=True)
class Totals:
    """Under one rule. Every problem counts in the denominator, the void and the too large as well."""

    correct_rate: float
    eager: Speeds
    compiled: Speeds
    not_compiled: int  # the timed problems where torch.compile fails, and eager stands in for it

    @classmethod
    def of(cls, rulings: Sequence[Ruling]) -> Self:
        return cls(
            sum(one.status == "correct" for one in rulings) / len(rulings),
            Speeds.of([one.speedup() for one in rulings]),
            Speeds.of([one.speedup(over_compiled=True) for one in rulings]),
            sum(bool(one.speedup()) and not one.compiled_us for one in rulings),
        )


@dataclass(frozen=True)
class Scoreboard:
    folder: str
    evolve: Totals
    kernelbench: Totals
    only_kernelbench: tuple[str, ...]  # the problems whose solutions pass their rule and fail ours
    problems: tuple[Score, ...]
    waiting: tuple[str, ...]  # the campaigns that have prompts to answer

    @classmethod
    def of(cls, folder: str, scores: Sequence[Score], waiting: Sequence[str]) -> Self:
        return cls(
            folder,
            Totals.of([one.evolve for one in scores]),
            Totals.of([one.kernelbench for one in scores]),
            tuple(f"{one.level}/{one.name}" for one in scores if one.passes_theirs_only),
            tuple(scores),
            tuple(waiting),
        )
