"""Enforces a run's limits. They count the whole campaign, earlier runs included."""

import asyncio
import math
from collections.abc import Mapping, Sequence

from evolve.campaign.setup.limits import on_spending
from evolve.config import BudgetSettings
from evolve.store import History
from evolve.utils.plurals import counted

Cost = Mapping[str, float]  # of one call, under each spending limit; absent where it is not yet known

_RESERVE_FACTOR = {"usd": 3, "tokens": 3, "replies": 1}  # a call in flight may cost more than any so far
_UNITS = {"tokens": "token", "replies": "reply"}
_PILOT_OVER = "the pilot is over"  # its limits are not the user's, so naming them would confuse


def now() -> float:
    """Return the event loop's time, which a simulation can control."""
    return asyncio.get_running_loop().time()


class Budget:
    """A run's limits. Those on dollars, tokens and replies stop only the LLMs, since judging is free."""

    def __init__(
        self, limits: BudgetSettings, history: History, began: float, *, pilot: bool = False
    ) -> None:
        self.limits = limits
        self._pilot = pilot
        self._history = history
        self._origin = began - history.seconds
        self._spending_limits = on_spending(limits)
        self._at_start = history.used()
        self.is_paced = bool(not pilot and limits.minutes and self._spending_limits)

    @property
    def seconds(self) -> float:
        """The campaign's running time, over all of its runs."""
        return now() - self._origin

    def used(self) -> dict[str, float]:
        """Return the amount that has been used under each limit."""
        return self._history.used() | {"minutes": self.seconds / 60}

    def evaluations_left(self) -> float:
        """Return how many more evaluations are allowed; infinite if there is no limit."""
        return (self.limits.evals or math.inf) - self._history.evaluations

    def why_spent(self) -> str | None:
        """Return which limit ends the run, if one does."""
        limits, history, best = self.limits, self._history, self._history.best_verdict()
        if limits.speedup and best and (best.speedup or 0) >= limits.speedup:
            return f"the target of {limits.speedup:g}× PyTorch's speed is reached"
        if self.evaluations_left() <= 0:
            evaluations = counted(limits.evals or 0, "evaluation")
            return _PILOT_OVER if self._pilot else f"the budget of {evaluations} is spent"
        if limits.minutes and self.seconds >= 60 * limits.minutes:
            return f"the budget of {limits.minutes:g} min is spent"
        if limits.stall and history.stall >= limits.stall:
            return f"{counted(limits.stall, 'evaluation')} in a row brought no new best"
        return None

    def why_unaffordable(self, cost: Cost, in_flight: Sequence[Cost] = ()) -> str | None:
        """Return why one more call is over budget, if it is.

        A call of unknown cost may take all that is left.
        """
        used = self.used()
        for name, limit in self._spending_limits.items():
            reserved = _RESERVE_FACTOR[name] * sum(other.get(name, math.inf) for other in in_flight)
            if cost.get(name) != 0 and used[name] + reserved + cost.get(name, 1e-9) > limit + 1e-12:
                if self._pilot and name == "replies":
                    return _PILOT_OVER
                amount = f"${limit:g}" if name == "usd" else counted(int(limit), _UNITS[name])
                return f"the budget of {amount} cannot pay for another reply"
        return None

    def is_ahead(self, cost: Cost, in_flight: Sequence[Cost]) -> bool:
        """Return whether spending is ahead of the time, or of the evaluations if those run out sooner."""
        if not self.is_paced:
            return False
        used = self.used()
        progress = max(self._progress(name, used[name]) for name in ("minutes", "evals"))
        return any(
            self._progress(name, used[name] + sum(other.get(name, 0) for other in in_flight)) > progress
            for name in self._spending_limits
            if cost.get(name) != 0
        )

    def share_used(self) -> float:
        """Return the largest share of any limit that has been used."""
        shares = (
            amount / limit for name, amount in self.used().items() if (limit := getattr(self.limits, name))
        )
        return min(1.0, max(shares, default=0.0))

    def _progress(self, name: str, amount: float) -> float:
        """Return the share that has been used of what was left when this run began."""
        left = (getattr(self.limits, name) or 0) - self._at_start[name]
        return (amount - self._at_start[name]) / left if left > 0 else 0
