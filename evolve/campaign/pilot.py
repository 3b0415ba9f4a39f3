"""Projects a campaign's time and cost from a pilot: a few real attempts."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from evolve.campaign.budget import Budget, now
from evolve.campaign.llm_pool import LLMPool
from evolve.campaign.state import CampaignState
from evolve.config import BudgetSettings
from evolve.store import History

_REPLIES = 6
_EVALUATIONS = 8
_EVALUATIONS_BESIDE_REPLIES = 40  # so that tuning does not end the pilot before the replies come
_TUNING_SHARE = 0.25  # of its weight: the least that it gets, so that the cost errs on the high side


class UsageMeter:
    """Measures the time that one run spends in LLM calls and in the judges."""

    def __init__(self, history: History) -> None:
        self.replies_before = len(history.replies)
        self.calls = 0
        self.call_seconds = 0.0
        self.evaluations = 0
        self.judge_seconds = 0.0  # during which the judge had anything to do
        self._judging = 0
        self._busy_since = 0.0

    def called(self, seconds: float) -> None:
        """Count one LLM call."""
        self.calls += 1
        self.call_seconds += seconds

    @contextmanager
    def judging(self, *, is_evaluation: bool = True) -> Iterator[None]:
        """Count the block as the judges' time. Overlapping ones share it."""
        self._busy_since = self._busy_since if self._judging else now()
        self._judging += 1
        try:
            yield
        finally:
            self._judging -= 1
        self.evaluations += is_evaluation
        self.judge_seconds += 0 if self._judging else now() - self._busy_since


@dataclass(frozen=True)
class Projection:
    """A pilot's forecast. The totals are for the whole campaign, and None where no limit would end it."""

    sampled_replies: int
    sampled_evaluations: int
    usd_per_hour: float | None  # None: the price is unknown
    evals_per_hour: float
    device_use: float  # the share of the time for which the judge has work
    ends_by: str | None  # the limit that is reached first
    minutes: float | None
    evals: int | None
    usd: float | None


def pilot_limits(limits: BudgetSettings, history: History, llm_pool: LLMPool) -> BudgetSettings:
    """Return limits that allow only a few more replies and evaluations."""
    replies = int(history.used()["replies"]) + _REPLIES
    evals = history.evaluations + (_EVALUATIONS_BESIDE_REPLIES if llm_pool.endpoints else _EVALUATIONS)
    return limits.model_copy(
        update={
            "replies": min(replies, limits.replies or replies),
            "evals": min(evals, limits.evals or evals),
        }
    )


def project(
    limits: BudgetSettings, state: CampaignState, llm_pool: LLMPool, budget: Budget, meter: UsageMeter
) -> Projection | None:
    """Return the forecast, or None if the pilot judged nothing."""
    if not meter.evaluations or not meter.judge_seconds:
        return None
    replies = list(state.history.replies.values())[meter.replies_before :]
    capacity = 60 * meter.evaluations / meter.judge_seconds
    left = {
        name: limit - amount
        for name, amount in budget.used().items()
        if (limit := getattr(limits, name)) is not None
    }
    rates = {"minutes": 1.0, "evals": capacity, "usd": 0.0, "tokens": 0.0, "replies": 0.0}  # per minute
    if replies and meter.calls:
        kernels = sum(reply.attempt in state.history.candidate_by_attempt for reply in replies)
        per_reply = {
            "replies": 1,
            "usd": sum(reply.usd or 0 for reply in replies) / len(replies),
            "tokens": sum(reply.input_tokens + reply.output_tokens for reply in replies) / len(replies),
            "evals": kernels / len(replies) * (1 + _tunes_per_kernel(state)),
        }
        rates |= _rates_per_minute(per_reply, _replies_per_minute(state, llm_pool, meter), capacity, left)
    ends = {name: max(0, amount) / rates[name] for name, amount in left.items() if rates[name]}
    first = min(ends, key=lambda name: (round(ends[name], 6), name != "minutes"), default=None)
    total = (
        {name: amount + rates[name] * ends[first] for name, amount in budget.used().items()} if first else {}
    )
    priced = all(reply.usd is not None for reply in replies)
    return Projection(
        sampled_replies=len(replies),
        sampled_evaluations=meter.evaluations,
        usd_per_hour=60 * rates["usd"] if priced else None,
        evals_per_hour=60 * rates["evals"],
        device_use=rates["evals"] / capacity,
        ends_by=first,
        minutes=total.get("minutes"),
        evals=round(total["evals"]) if total else None,
        usd=total.get("usd") if priced else None,
    )


def _rates_per_minute(
    per_reply: dict[str, float], most_replies: float, capacity: float, left: dict[str, float]
) -> dict[str, float]:
    """Return how fast each limit is used.

    The slower of the LLMs and the judge decides, unless pacing holds the LLMs back.
    """
    replies = min(most_replies, capacity / per_reply["evals"] if per_reply["evals"] else math.inf)
    affordable = [
        max(0, left[name]) / per_reply[name]
        for name in ("usd", "tokens", "replies")
        if name in left and per_reply[name]
    ]
    if (
        left.get("minutes", 0) > 0
        and affordable
        and min(affordable) * per_reply["evals"] < left.get("evals", math.inf)
    ):
        lasts = min(left["minutes"], left.get("evals", math.inf) / capacity)
        if min(affordable) / lasts < replies:
            return {name: amount * min(affordable) / lasts for name, amount in per_reply.items()} | {
                "evals": capacity
            }
    return {name: amount * replies for name, amount in per_reply.items()}


def _replies_per_minute(state: CampaignState, llm_pool: LLMPool, meter: UsageMeter) -> float:
    slots = sum(endpoint.client.settings.concurrency for endpoint in llm_pool.endpoints.values())
    if all(island.settings.strategy == "climb" for island in state.population.islands.values()):
        slots = min(slots, len(state.population.islands))
    return 60 * slots * meter.calls / max(meter.call_seconds, 1e-9)


def _tunes_per_kernel(state: CampaignState) -> float:
    """Return how many evaluations the mutators that need no LLM earn with each kernel of an LLM's."""
    islands = state.population.islands.values()
    return _TUNING_SHARE * sum(island.tuning_quota.tunes_per_reply for island in islands) / len(islands)
