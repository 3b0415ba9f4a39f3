"""A run's limits. They count the whole campaign, earlier runs included."""

import math
import time

from evolve.config import BudgetSettings
from evolve.store import History


class Budget:
    def __init__(self, limits: BudgetSettings, seconds_before: float) -> None:
        self.limits = limits
        self._origin = time.monotonic() - seconds_before

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin

    def evaluations_left(self, history: History) -> float:
        return (self.limits.evals or math.inf) - history.evaluations

    def dollars_left(self, history: History) -> float:
        return math.inf if self.limits.usd is None else self.limits.usd - history.usd

    def spent(self, history: History) -> str | None:
        """The limit that ends the run, if one does. Dollars end only the asking: judging is free."""
        if self.evaluations_left(history) <= 0:
            return f"the budget of {self.limits.evals} evaluations is spent"
        if self.limits.minutes and self.seconds >= 60 * self.limits.minutes:
            return f"the budget of {self.limits.minutes:g} min is spent"
        return None

    def share_used(self, history: History) -> float:
        used = [
            (history.evaluations, self.limits.evals),
            (self.seconds / 60, self.limits.minutes),
            (history.usd, self.limits.usd),
        ]
        return min(1.0, max((amount / limit for amount, limit in used if limit), default=0.0))
