"""The models of a run: which serves each island, and whether it may be asked now."""

import logging
from collections import Counter
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Self

from evolve.campaign.budget import Budget
from evolve.config import Settings
from evolve.errors import UsageError
from evolve.llm import Completion, Model, default_models
from evolve.records import Attempt, Outcome, Reply

HOW_TO_ADD_AN_LLM = "set GEMINI_API_KEY or name a model under llm in islands.yaml"
_log = logging.getLogger("evolve")
# Useless replies use up no evaluations, so without this a broken model could be paid for ever.
_USELESS_IN_A_ROW = 25


class Roster:
    def __init__(self, assigned: dict[str, str], models: dict[str, Model]) -> None:
        self.assigned = assigned  # the name of each island's model, if it has one
        self.models = models  # those that are not external
        self.set_aside: dict[str, str] = {}  # for the rest of this run, with the reason
        self.in_flight: Counter[str] = Counter()
        self._dearest: dict[str, float] = {}
        self._useless: Counter[str] = Counter()

    @classmethod
    @asynccontextmanager
    async def connect(cls, settings: Settings, budget: Budget) -> AsyncIterator[Self]:
        named = settings.llm or default_models()
        asking = [island for island in settings.islands if set(settings.mutators_of(island)) != {"tune"}]
        assigned = {island.name: island.llm or next(iter(named)) for island in asking if named}
        if not named and not any("tune" in settings.mutators_of(island) for island in settings.islands):
            raise UsageError(f"these mutators need an LLM: {HOW_TO_ADD_AN_LLM}")
        async with AsyncExitStack() as stack:
            models = {}
            for name in dict.fromkeys(assigned.values()):
                if named[name].provider != "external":
                    model = models[name] = Model(name, named[name])
                    stack.push_async_callback(model.close)
                    if budget.limits.usd is not None and model.cost(Completion("")) is None:
                        raise UsageError(
                            f"a dollar limit needs the price of '{model.id}'; under llm.{name}, set "
                            "price: {input: ..., output: ...} in dollars for a million tokens (0 if free)"
                        )
                    await model.check()
            yield cls(assigned, models)

    @property
    def is_empty(self) -> bool:
        return not self.assigned

    @property
    def has_external(self) -> bool:
        return any(name not in self.models for name in self.assigned.values())

    def ready(self, name: str | None, dollars_left: float) -> Model | None:
        """The model, if it has a free slot and the budget can bear one more call beside those in flight."""
        model = self.models.get(name or "")
        if model is None or model.name in self.set_aside or self.in_flight[model.name] >= model.concurrency:
            return None
        return model if self.affords(model, dollars_left) else None

    def affords(self, model: Model, dollars_left: float) -> bool:
        if dollars_left == float("inf") or not model.cost(Completion("", input_tokens=1, output_tokens=1)):
            return True
        # Until a model has answered once, a call might cost anything.
        reserved = sum(
            count * self._dearest.get(name, dollars_left) for name, count in self.in_flight.items()
        )
        return dollars_left - reserved > self._dearest.get(model.name, 0)

    def remember(self, replies: Collection[Reply]) -> None:
        """Learn from earlier runs what a reply can cost."""
        for model in self.models.values():
            if costs := [reply.usd or 0 for reply in replies if reply.model == model.id]:
                self._dearest[model.name] = max(costs)

    def note(self, model: Model, usd: float | None, result: Attempt) -> None:
        self._dearest[model.name] = max(usd or 0, self._dearest.get(model.name, 0))
        if result.outcome is Outcome.PENDING:
            self._useless[model.name] = 0
        elif result.outcome is not Outcome.IDEAS:
            self._useless[model.name] += 1
            if self._useless[model.name] >= _USELESS_IN_A_ROW:
                self.put_aside(
                    model, f"{_USELESS_IN_A_ROW} replies in a row were useless; the last: {result.reason}"
                )

    def put_aside(self, model: Model, why: str) -> None:
        if model.name not in self.set_aside:
            self.set_aside[model.name] = f"llm '{model.name}' is set aside: {why.splitlines()[0]}"
            _log.warning(self.set_aside[model.name])
