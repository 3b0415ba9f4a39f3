"""Decides which of a model's problems gets the next slice of the budget, and how much. It does no I/O."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from evolve.config import BudgetSettings
from evolve.core.floors import share_of_floor
from evolve.core.records import Bench
from evolve.core.speedup import weighted_mean
from evolve.models.manifest import Bottleneck
from evolve.store import History
from evolve.utils.plurals import counted

SHARED_LIMITS = ("evals", "minutes", "usd", "tokens", "replies")
_SLICE = 16  # evaluations; each slice starts a judge, so slices grow with their campaign
_MIN_SLICE = 4
_DEFAULT_STALL = 32
_NEAR_ROOFLINE = 0.9
_SHARE_IF_UNKNOWN = 0.5  # of the roofline, once its estimate has been beaten
_FIRST_SLICE_GAIN = 0.5  # the share of its headroom that a first slice is expected to gain
_LATER_SLICE_GAIN = 0.1  # the same for a later slice, on top of recent progress


@dataclass(frozen=True)
class ProblemState:
    """One problem with its campaign so far. Its times are for one pass of the model."""

    problem: Bottleneck
    history: History | None

    @property
    def used(self) -> dict[str, float]:
        """The amount of each shared limit that its campaign has used."""
        if not (history := self.history):
            return dict.fromkeys(SHARED_LIMITS, 0)
        return history.used()

    @property
    def speedup(self) -> float | None:
        """Its best kernel's speed-up over eager PyTorch."""
        if self.history and (best := self.history.best()) and (verdict := self.history.verdict(best.id)):
            return verdict.speedup
        return None

    @property
    def saved_us(self) -> float:
        """The time that its best kernel saves."""
        return max(0.0, self.problem.saved_us(self.speedup))

    @property
    def roofline_share(self) -> float:
        """The share of the roofline that eager or the best kernel reaches, whichever is faster.

        It comes from the judge's times once there are any, and from the model's profile before that.
        """
        if not self.history:
            share = self.problem.floor_us / self.problem.time_us
            return share if share <= 1 else _SHARE_IF_UNKNOWN
        bench, best = self.history.bench, self.history.best()
        is_faster = (self.speedup or 0) > 1
        times_us = self.history.times_us(best) if is_faster else [shape.eager_us for shape in bench.shapes]
        return share_of_floor(bench, times_us) or _SHARE_IF_UNKNOWN

    @property
    def expected_us(self) -> float:
        """The time that the next slice should save: a share of the headroom, by recent progress."""
        headroom = (self.problem.time_us - self.saved_us) * max(1 - self.roofline_share, 1 - _NEAR_ROOFLINE)
        if not self.history or not self.history.evaluations:
            return headroom * _FIRST_SLICE_GAIN
        gain = _LATER_SLICE_GAIN / (1 + self.history.stall / _SLICE) + _recent_progress(self.history)
        return headroom * min(gain, _FIRST_SLICE_GAIN) * min(1, self.speedup or 1)

    def why_done(self, stall: int | None, *, has_run: bool) -> str | None:
        """Return why it should get no more of the budget, or None.

        `has_run` says whether it has had a slice in this run. A stall with no LLM counts only then, because a
        later run may add an LLM.
        """
        if not (history := self.history) or _has_user_work(history):
            return None
        if history.evaluations and self.roofline_share >= _NEAR_ROOFLINE:
            return f"it is at {min(1, self.roofline_share):.0%} of the roofline"
        stalled = min(history.stall, len(history.replies)) if history.replies else history.stall * has_run
        if stalled >= (stall or _DEFAULT_STALL):
            return f"{counted(history.stall, 'evaluation')} in a row brought no new best"
        return None


def choose(states: Sequence[ProblemState]) -> ProblemState:
    """Return the problem that should save the most time. A µs counts the same wherever it is saved."""
    return max(states, key=lambda state: state.expected_us)


def remaining_budget(limits: BudgetSettings, states: Sequence[ProblemState]) -> dict[str, float]:
    """Return what is left of each limit that is set."""
    return {
        name: max(0, limit - sum(state.used[name] for state in states))
        for name in SHARED_LIMITS
        if (limit := getattr(limits, name)) is not None
    }


def slice_for(
    chosen: ProblemState, active: Sequence[ProblemState], remaining: dict[str, float]
) -> BudgetSettings:
    """Return a campaign's limits for its next slice.

    A first slice leaves an equal share of the budget for each active problem that has not started.
    """
    shares = 1 if chosen.history else sum(state.history is None for state in active)
    extra = {name: amount / shares for name, amount in remaining.items()}
    extra["evals"] = min(extra.get("evals", math.inf), max(_SLICE, chosen.used["evals"] / 2))
    extra["evals"] = max(extra["evals"], min(remaining.get("evals", 0), _MIN_SLICE))
    limits = {
        name: chosen.used[name] + (amount if name in ("minutes", "usd") else math.ceil(amount))
        for name, amount in extra.items()
    }
    return BudgetSettings().model_copy(update=limits)  # not validated, because a limit may be 0 here


def _recent_progress(history: History) -> float:
    """Return the share of the distance to the roofline's time that the last slice covered."""
    verdicts = list(history.verdicts[history.bench.key].values())
    times = [verdict.time_us if verdict.confirmed and verdict.time_us else math.inf for verdict in verdicts]
    before = min(times[:-_SLICE], default=math.inf)
    before = before if before < math.inf else history.seed_us() or history.bench.eager_us
    now = min([before, *times])
    return (before - now) / max(before - _floor_us(history.bench), before * (1 - _NEAR_ROOFLINE))


def _has_user_work(history: History) -> bool:
    """Return whether a reply or a kernel from the user waits. It is judged even after a stall."""
    return any(
        plan.added or (plan.id in history.replies and history.replies[plan.id].llm is None)
        for plan in history.unfinished.values()
    )


def _floor_us(bench: Bench) -> float:
    return weighted_mean([shape.floor_us for shape in bench.shapes], bench.shapes)
