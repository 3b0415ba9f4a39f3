"""Which of a model's problems gets the next slice of the budget, and how much. It does no I/O."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from evolve.config import BudgetSettings
from evolve.core.records import Bench
from evolve.core.speedup import weighted_mean
from evolve.models.manifest import Bottleneck
from evolve.store import History

SHARED_LIMITS = ("evals", "minutes", "usd", "tokens", "replies")
_SLICE = 16  # evaluations; each slice starts a judge, so they grow with their campaign
_LEAST_SLICE = 4
_STALL = 32
_NEAR_ROOFLINE = 0.9
_FIRST_HOPE = 0.5  # the share of its headroom that a first slice is taken to win
_LASTING_HOPE = 0.1  # and a later one, whatever the last achieved


@dataclass(frozen=True)
class Standing:
    """Its times are those in one pass of the model."""

    problem: Bottleneck
    history: History | None

    @property
    def used(self) -> dict[str, float]:
        if not (history := self.history):
            return dict.fromkeys(SHARED_LIMITS, 0)
        return history.used()

    @property
    def speedup(self) -> float | None:
        """Of its best kernel over eager PyTorch."""
        if self.history and (best := self.history.best()) and (verdict := self.history.verdict(best.id)):
            return verdict.speedup
        return None

    @property
    def saved_us(self) -> float:
        return max(0.0, self.problem.saved_us(self.speedup))

    @property
    def roofline_share(self) -> float:
        """Of the faster of eager and the best kernel; by the judge's figures, once there are any."""
        if not self.history:
            return self.problem.floor_us / self.problem.time_us
        bench = self.history.bench
        return _floor_us(bench) / bench.eager_us * max(1, self.speedup or 1)

    @property
    def expected_us(self) -> float:
        """What the next slice should win: the headroom, times the share that recent progress promises."""
        headroom = (self.problem.time_us - self.saved_us) * max(1 - self.roofline_share, 1 - _NEAR_ROOFLINE)
        if not self.history or not self.history.evaluations:
            return headroom * _FIRST_HOPE
        hope = _LASTING_HOPE / (1 + self.history.stall / _SLICE) + _recent_progress(self.history)
        return headroom * min(hope, _FIRST_HOPE) * min(1, self.speedup or 1)

    def why_done(self, stall: int | None, *, has_run: bool) -> str | None:
        """`has_run` in this run. A stall of the tuner alone lasts no longer, for an LLM may join."""
        if not (history := self.history) or _has_told_work(history):
            return None
        if history.evaluations and self.roofline_share >= _NEAR_ROOFLINE:
            return f"it is at {min(1, self.roofline_share):.0%} of the roofline"
        fruitless = min(history.stall, len(history.replies)) if history.replies else history.stall * has_run
        if fruitless >= (stall or _STALL):
            return f"{history.stall} evaluations in a row brought no new best"
        return None


def choose(standings: Sequence[Standing]) -> Standing:
    """By Amdahl's law, a µs is worth the same wherever it is saved."""
    return max(standings, key=lambda one: one.expected_us)


def left(limits: BudgetSettings, standings: Sequence[Standing]) -> dict[str, float]:
    return {
        name: max(0, limit - sum(one.used[name] for one in standings))
        for name in SHARED_LIMITS
        if (limit := getattr(limits, name)) is not None
    }


def slice_for(chosen: Standing, rivals: Sequence[Standing], remaining: dict[str, float]) -> BudgetSettings:
    """Its campaign's limits for one slice. A first one leaves as much for each rival that has not begun."""
    shares = 1 if chosen.history else sum(one.history is None for one in rivals)
    more = {name: amount / shares for name, amount in remaining.items()}
    more["evals"] = min(more.get("evals", math.inf), max(_SLICE, chosen.used["evals"] / 2))
    more["evals"] = max(more["evals"], min(remaining.get("evals", 0), _LEAST_SLICE))
    limits = {
        name: chosen.used[name] + (amount if name in ("minutes", "usd") else math.ceil(amount))
        for name, amount in more.items()
    }
    return BudgetSettings().model_copy(update=limits)  # unchecked, for a limit may be 0 here


def _recent_progress(history: History) -> float:
    """The share of the way to the floor that the last slice went."""
    verdicts = list(history.verdicts[history.bench.key].values())
    times = [one.time_us if one.confirmed and one.time_us else math.inf for one in verdicts]
    before = min(times[:-_SLICE], default=math.inf)
    before = before if before < math.inf else history.seed_us() or history.bench.eager_us
    now = min([before, *times])
    return (before - now) / max(before - _floor_us(history.bench), before * (1 - _NEAR_ROOFLINE))


def _has_told_work(history: History) -> bool:
    """What a user has told or added is judged even where the search has moved on."""
    return any(
        plan.added or (plan.id in history.replies and history.replies[plan.id].llm is None)
        for plan in history.unfinished.values()
    )


def _floor_us(bench: Bench) -> float:
    return weighted_mean([shape.floor_us for shape in bench.shapes], bench.shapes)
