"""A run's limits. They count the whole campaign, earlier runs included."""

import asyncio
import math
from collections.abc import Mapping, Sequence

from evolve.campaign.setup.limits import on_spending
from evolve.config import BudgetSettings
from evolve.store import History

Cost = Mapping[str, float]  # of one call, under each limit on asking; absent where it is not yet known

_CAUTION = {"usd": 3, "tokens": 3, "replies": 1}  # a call in flight may be dearer than any so far
_PILOT_OVER = "the pilot is over"  # its limits are not the user's, so naming them would puzzle


def now() -> float:
    return asyncio.get_running_loop().time()


class Budget:
    """Limits on dollars, tokens and replies end only the asking, for judging is free."""

    def __init__(
        self, limits: BudgetSettings, history: History, began: float, *, pilot: bool = False
    ) -> None:
        self.limits = limits
        self._pilot = pilot
        self._history = history
        self._origin = began - history.seconds
        self._asking = on_spending(limits)
        self._at_start = history.used()
        self.is_paced = bool(not pilot and limits.minutes and self._asking)

    @property
    def seconds(self) -> float:
        return now() - self._origin

    def used(self) -> dict[str, float]:
        return self._history.used() | {"minutes": self.seconds / 60}

    def evaluations_left(self) -> float:
        return (self.limits.evals or math.inf) - self._history.evaluations

    def spent(self) -> str | None:
        """The limit that ends the run, if one does."""
        limits, history, best = self.limits, self._history, self._history.best_verdict()
        if limits.speedup and best and (best.speedup or 0) >= limits.speedup:
            return f"the target of {limits.speedup:g}× PyTorch's speed is reached"
        if self.evaluations_left() <= 0:
            return _PILOT_OVER if self._pilot else f"the budget of {limits.evals} evaluations is spent"
        if limits.minutes and self.seconds >= 60 * limits.minutes:
            return f"the budget of {limits.minutes:g} min is spent"
        if limits.stall and history.stall >= limits.stall:
            return f"{limits.stall} evaluations in a row brought no new best"
        return None

    def bars(self, cost: Cost, in_flight: Sequence[Cost] = ()) -> str | None:
        """Why one more call is too many, if it is. A call of unknown cost may take all that is left."""
        used = self.used()
        for name, limit in self._asking.items():
            reserved = _CAUTION[name] * sum(other.get(name, math.inf) for other in in_flight)
            if cost.get(name) != 0 and used[name] + reserved + cost.get(name, 1e-9) > limit + 1e-12:
                if self._pilot and name == "replies":
                    return _PILOT_OVER
                amount = f"${limit:g}" if name == "usd" else f"{limit:,} {name}"
                return f"the budget of {amount} cannot pay for another reply"
        return None

    def is_ahead(self, cost: Cost, in_flight: Sequence[Cost]) -> bool:
        """Whether spending has outrun the time, or the evaluations if those are running out sooner."""
        if not self.is_paced:
            return False
        used = self.used()
        progress = max(self._progress(name, used[name]) for name in ("minutes", "evals"))
        return any(
            self._progress(name, used[name] + sum(other.get(name, 0) for other in in_flight)) > progress
            for name in self._asking
            if cost.get(name) != 0
        )

    def share_used(self) -> float:
        shares = (
            amount / limit for name, amount in self.used().items() if (limit := getattr(self.limits, name))
        )
        return min(1.0, max(shares, default=0.0))

    def _progress(self, name: str, amount: float) -> float:
        """The share that is gone of what was left when this run began."""
        left = (getattr(self.limits, name) or 0) - self._at_start[name]
        return (amount - self._at_start[name]) / left if left > 0 else 0
