"""Sends prompts to models, and accounts for every request: answered, refused or lost."""

import logging
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from evolve.campaign.budget import now
from evolve.campaign.llm_pool import LLMEndpoint, LLMPool
from evolve.campaign.pilot import UsageMeter
from evolve.campaign.recorder import AttemptRecorder
from evolve.campaign.state import CampaignState
from evolve.core.errors import UsageError
from evolve.core.records import LostRequest, Start
from evolve.llm import Completion, RequestLost, RequestRefused, Unavailable
from evolve.store import conversation
from evolve.utils.plurals import counted

_log = logging.getLogger("evolve")


class LLMRequests:
    """Sends requests, and stores each one's reply or its estimated cost."""

    def __init__(
        self, state: CampaignState, recorder: AttemptRecorder, llm_pool: LLMPool, meter: UsageMeter
    ) -> None:
        self._state = state
        self._history = state.history
        self._recorder = recorder
        self._llm_pool = llm_pool
        self._meter = meter
        self._in_flight: dict[str, LLMEndpoint] = {}  # by attempt

    def send(self, attempt: str, endpoint: LLMEndpoint) -> Coroutine[Any, Any, None]:
        """Take one of the endpoint's slots now, and return the work of asking for the reply and storing it.

        If no reply comes, the attempt waits to be sent again.
        """
        endpoint.in_flight += 1
        return self._send(attempt, endpoint)

    async def _send(self, attempt: str, endpoint: LLMEndpoint) -> None:
        self._in_flight[attempt] = endpoint
        try:
            await self._ask(attempt, endpoint)
        finally:
            endpoint.in_flight -= 1
            del self._in_flight[attempt]

    def abandoned(self) -> list[LostRequest]:
        """Return records for the requests that a run leaves in flight as it ends."""
        return [
            endpoint.lost_request(attempt, "the run ended") for attempt, endpoint in self._in_flight.items()
        ]

    def lost_in_a_kill(self) -> list[LostRequest]:
        """Return records for the requests that may have been in flight, if the last run was killed."""
        history, endpoints = self._history, self._llm_pool.endpoints
        if not isinstance(history.phase, Start):
            return []
        waiting = (
            attempt
            for attempt in history.unfinished
            if attempt in history.prompts and attempt not in history.replies
        )
        lost = [
            endpoints[llm].lost_request(attempt, "the run was killed")
            for attempt in waiting
            if (llm := history.prompts[attempt].llm) in endpoints
        ]
        if lost:
            tokens, usd = sum(request.tokens for request in lost), sum(request.usd for request in lost)
            _log.warning(
                f"The last run ended with {counted(len(lost), 'request')} in flight. Each is sent again, and "
                f"may have been billed, so {counted(tokens, 'token')} and ${usd:.2f} count against the "
                "limits."
            )
        return lost

    async def _ask(self, attempt: str, endpoint: LLMEndpoint) -> None:
        client, began = endpoint.client, now()
        try:
            completion = await client.complete(conversation(self._state.store, self._history, attempt))
        except RequestLost as lost:
            return self._charge(attempt, endpoint, lost)
        except RequestRefused as refusal:
            if endpoint.blames_settings_for_refusal():
                return self._dismiss(endpoint, UsageError(f"llm '{endpoint.name}': {refusal}"))
            return self._store_failure(attempt, endpoint, Completion("", str(refusal)), 0.0)
        except Unavailable as error:
            return endpoint.pause(error) if client.retrying else None
        except UsageError as error:
            return self._dismiss(endpoint, error)
        self._meter.called(now() - began)
        result = self._recorder.receive_reply(
            attempt, completion, client.id, client.cost(completion), endpoint.name
        )
        endpoint.learn(self._history.replies[attempt])
        return endpoint.answered(result)

    def _dismiss(self, endpoint: LLMEndpoint, error: UsageError) -> None:
        """Stop using an LLM, or end the run if no other is available."""
        if all(other.is_paused for other in self._llm_pool.endpoints.values() if other is not endpoint):
            raise error
        endpoint.dismiss(str(error))

    def _charge(self, attempt: str, endpoint: LLMEndpoint, lost: RequestLost) -> None:
        """Count a lost request as spent. Its prompt is sent once more, if the budget allows."""
        record = endpoint.lost_request(attempt, str(lost), lost.estimate)
        if attempt not in self._history.lost_requests:
            self._state.record(record)
            _log.warning(f"A request to llm '{endpoint.name}' is lost, and counts against the limits: {lost}")
            return
        estimate = replace(lost.estimate, fault=f"the request was lost twice: {lost}")
        estimate = replace(estimate, output_tokens=record.tokens - estimate.input_tokens)
        self._store_failure(attempt, endpoint, estimate, record.usd if endpoint.client.is_priced else None)
        endpoint.gave_up(str(lost))

    def _store_failure(
        self, attempt: str, endpoint: LLMEndpoint, failure: Completion, usd: float | None
    ) -> None:
        self._recorder.receive_reply(attempt, failure, endpoint.client.id, usd, endpoint.name)
