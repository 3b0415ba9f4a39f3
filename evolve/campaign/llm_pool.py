"""The LLMs of a run: which serve each island, what a call costs, and which are paused."""

import logging
import math
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Self

from evolve.campaign.budget import Cost, now
from evolve.config import BudgetSettings, LLMSettings, Settings, needs_llm
from evolve.core.errors import UsageError
from evolve.core.outcomes import Outcome
from evolve.core.records import Attempt, LostRequest, Reply
from evolve.llm import Completion, LLMClient, Unavailable, default_models
from evolve.store import History
from evolve.utils.plugins import Plugins

HOW_TO_ADD_AN_LLM = "set GEMINI_API_KEY or name a model under llm in islands.yaml"
_log = logging.getLogger("evolve")
# Useless replies use up no evaluations, so without this a broken model could be paid for ever.
_MOST_USELESS_IN_A_ROW = 25
_MOST_FAILURES_IN_A_ROW = 3  # refused, or lost twice; so many are no accident of one prompt
_FIRST_PAUSE, _LONGEST_PAUSE = 60, 1800  # seconds


class LLMEndpoint:
    """One LLM's state in a run: its requests in flight, their expected cost, and its failures."""

    def __init__(self, client: LLMClient) -> None:
        self.client = client
        self.name = client.name
        self.in_flight = 0
        self.trouble: str | None = None  # why it was last paused; None once it answers again
        self.cost: dict[str, float] = {"replies": 1} | ({"usd": 0} if client.is_free else {})
        self._down_since = 0.0
        self._paused_until = -math.inf
        self._useless = 0
        self._failures = 0
        self._has_answered = False

    @property
    def is_paused(self) -> bool:
        return now() < self._paused_until

    @property
    def is_awaited(self) -> bool:
        """Whether a run with nothing else to do waits for its pause to end."""
        return self.is_paused and self._paused_until - self._down_since <= (self.client.settings.wait or 0)

    @property
    def has_free_slot(self) -> bool:
        return self.in_flight < self.client.settings.concurrency

    def learn(self, reply: Reply) -> None:
        """Update the expected cost of a call from a reply."""
        self._has_answered |= bool(reply.input_tokens)
        self.expect(reply.usd, reply.input_tokens + reply.output_tokens)

    def expect(self, usd: float | None, tokens: int) -> None:
        """Raise the expected cost of a call, which is that of the most expensive so far."""
        for name, amount in (("usd", usd), ("tokens", tokens)):
            if amount:
                self.cost[name] = max(amount, self.cost.get(name, 0))

    def lost_request(self, attempt: str, reason: str, estimate: Completion | None = None) -> LostRequest:
        """Return the record of a lost request, which counts as no cheaper than any reply so far."""
        if estimate:
            self.expect(self.client.cost(estimate), estimate.input_tokens + estimate.output_tokens)
        return LostRequest(attempt, reason, self.cost.get("usd", 0), int(self.cost.get("tokens", 0)))

    def blames_settings_for_refusal(self) -> bool:
        """Count a refusal, and return whether a setting is a likelier cause than that one prompt."""
        self._failures += 1
        return self._failures >= _MOST_FAILURES_IN_A_ROW or not self._has_answered

    def gave_up(self, why: str) -> None:
        """Count a prompt that was lost twice. Several in a row disable the LLM."""
        self._failures += 1
        if self._failures >= _MOST_FAILURES_IN_A_ROW:
            self.dismiss(f"llm '{self.name}' is set aside: {self._failures} prompts in a row failed; {why}")

    def answered(self, result: Attempt) -> None:
        """Count a reply. Many useless ones in a row disable the LLM."""
        self._failures = 0
        if self.trouble and not self.is_paused:
            self.trouble = None
            _log.warning(f"llm '{self.name}' answers again")
        if result.outcome is Outcome.PENDING:
            self._useless = 0
        elif result.outcome is not Outcome.IDEAS:
            self._useless += 1
            if self._useless == _MOST_USELESS_IN_A_ROW:
                why = f"{_MOST_USELESS_IN_A_ROW} replies in a row were useless; the last: {result.reason}"
                self.dismiss(f"llm '{self.name}' is set aside: {why.splitlines()[0]}")

    def pause(self, error: Unavailable) -> None:
        """Pause for as long as the outage has lasted so far, unless the server asks for longer."""
        if not self.is_paused:
            self._down_since = self._down_since if self.trouble else now()
            seconds = max(min(now() - self._down_since, _LONGEST_PAUSE), _FIRST_PAUSE, error.retry_after or 0)
            self._paused_until = now() + seconds
            self.trouble = f"llm '{self.name}' is paused: {error}"
            _log.warning(f"llm '{self.name}' is paused for {seconds / 60:.0f} min: {error}")

    def dismiss(self, why: str) -> None:
        """Stop using the LLM for the rest of this run."""
        if self._paused_until < math.inf:
            self._paused_until, self.trouble = math.inf, why
            _log.warning(why)


class LLMPool:
    """The endpoints of a run, and the islands that each one serves."""

    def __init__(self, assigned: dict[str, tuple[str, ...]], endpoints: dict[str, LLMEndpoint]) -> None:
        self.assigned = assigned  # the names of each island's models, if it has any
        self.endpoints = endpoints  # of those that are not external

    @classmethod
    @asynccontextmanager
    async def connect(
        cls, settings: Settings, limits: BudgetSettings, plugins: Plugins
    ) -> AsyncIterator[Self]:
        """Open a client for each LLM that an island uses, and check its key, address and price."""
        named = settings.llm or default_models()
        assigned = assignments(settings, named)
        mutators = [item for island in settings.islands for item in settings.mutators_of(island).items()]
        if not named and all(needs_llm(*item) for item in mutators):
            raise UsageError(f"these mutators need an LLM: {HOW_TO_ADD_AN_LLM}")
        sharing = {name for names in assigned.values() if len(names) > 1 for name in names}
        async with AsyncExitStack() as stack:
            endpoints = {}
            for name in dict.fromkeys(name for names in assigned.values() for name in names):
                if named[name].is_called:
                    client = LLMClient(name, named[name], plugins)
                    stack.push_async_callback(client.close)
                    if not client.is_priced and (limits.usd is not None or name in sharing):
                        raise _unpriced(client, "sharing an island" if name in sharing else "a dollar limit")
                    await client.check()
                    endpoints[name] = LLMEndpoint(client)
            yield cls(assigned, endpoints)

    @property
    def is_empty(self) -> bool:
        return not self.assigned

    @property
    def has_external(self) -> bool:
        """Whether some island's prompts are answered through `ask` and `tell`."""
        return any(name not in self.endpoints for names in self.assigned.values() for name in names)

    def of(self, island: str) -> list[LLMEndpoint]:
        """Return the endpoints that serve an island."""
        return [self.endpoints[name] for name in self.assigned.get(island, ()) if name in self.endpoints]

    def costs_in_flight(self) -> list[Cost]:
        """Return the expected cost of each request in flight."""
        return [endpoint.cost for endpoint in self.endpoints.values() for _ in range(endpoint.in_flight)]

    def remember(self, history: History) -> None:
        """Learn from earlier runs what a request can cost."""
        for reply in history.replies.values():
            for endpoint in self.endpoints.values():
                if reply.model == endpoint.client.id and reply.llm in (endpoint.name, None):
                    endpoint.learn(reply)
        for attempt, requests in history.lost_requests.items():
            if llm := self.endpoints.get(history.prompts[attempt].llm or ""):
                llm.expect(requests[-1].usd, requests[-1].tokens)

    def stop_retrying(self) -> None:
        """Make failed requests give up at once, because the run is ending."""
        for endpoint in self.endpoints.values():
            endpoint.client.retrying = False


def assignments(settings: Settings, named: dict[str, LLMSettings]) -> dict[str, tuple[str, ...]]:
    """Return the names of the LLMs for each island that has both prompts and an LLM."""
    found = {
        island.name: settings.llms_of(island) if settings.llm else tuple(named)
        for island in settings.islands
        if any(needs_llm(*item) for item in settings.mutators_of(island).items())
    }
    return {island: names for island, names in found.items() if names}


def _unpriced(client: LLMClient, purpose: str) -> UsageError:
    return UsageError(
        f"{purpose} needs the price of '{client.id}'; under llm.{client.name}, set "
        "price: {input: ..., output: ...} in dollars for a million tokens (0 if free)"
    )
