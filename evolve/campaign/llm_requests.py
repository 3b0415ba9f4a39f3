"""Sends prompts to models, and accounts for every request: answered, refused or lost."""

import logging
from dataclasses import replace

from evolve.campaign.budget import now
from evolve.campaign.llm_pool import Roster, Seat
from evolve.campaign.pilot import Meter
from evolve.campaign.recorder import Workshop
from evolve.campaign.state import State
from evolve.core.errors import UsageError
from evolve.core.records import LostRequest, Start
from evolve.llm import Completion, RequestLost, RequestRefused, Unavailable

_log = logging.getLogger("evolve")


class Requests:
    def __init__(self, state: State, workshop: Workshop, roster: Roster, meter: Meter) -> None:
        self._state = state
        self._history = state.history
        self._workshop = workshop
        self._roster = roster
        self._meter = meter
        self._in_flight: dict[str, Seat] = {}  # by attempt

    async def send(self, attempt: str, seat: Seat) -> None:
        """Ask for an attempt's reply, and store it. With no reply, the attempt waits to be sent again."""
        self._in_flight[attempt] = seat
        try:
            await self._ask(attempt, seat)
        finally:
            seat.in_flight -= 1
            del self._in_flight[attempt]

    def abandoned(self) -> list[LostRequest]:
        """Return records for the requests that a run leaves in flight as it ends."""
        return [seat.lost_request(attempt, "the run ended") for attempt, seat in self._in_flight.items()]

    def lost_in_a_kill(self) -> list[LostRequest]:
        """Return records for the requests that may have been in flight, if the last run was killed."""
        history, seats = self._history, self._roster.seats
        if not isinstance(history.phase, Start):
            return []
        waiting = (one for one in history.unfinished if one in history.prompts and one not in history.replies)
        lost = [
            seats[llm].lost_request(attempt, "the run was killed")
            for attempt in waiting
            if (llm := history.prompts[attempt].llm) in seats
        ]
        if lost:
            tokens, usd = sum(request.tokens for request in lost), sum(request.usd for request in lost)
            _log.warning(
                f"The last run ended with calls in flight ({len(lost)}). They are sent again, and in case "
                f"they were billed, {tokens:,} tokens and ${usd:.2f} count against the limits."
            )
        return lost

    async def _ask(self, attempt: str, seat: Seat) -> None:
        prompt, model, began = self._history.prompts[attempt], seat.model, now()
        try:
            completion = await model.complete(self._state.store.text(prompt.text), prompt.stable)
        except RequestLost as lost:
            return self._charge(attempt, seat, lost)
        except RequestRefused as refusal:
            if seat.blames_settings_for_refusal():
                return self._dismiss(seat, UsageError(f"llm '{seat.name}': {refusal}"))
            return self._end(attempt, seat, Completion("", str(refusal)), 0.0)
        except Unavailable as error:
            return seat.pause(error) if model.retrying else None
        except UsageError as error:
            return self._dismiss(seat, error)
        self._meter.called(now() - began)
        seat.learn(
            self._workshop.keep_reply(attempt, completion, model.id, model.cost(completion), seat.name)
        )
        return seat.answered(self._workshop.take_reply(attempt))

    def _dismiss(self, seat: Seat, error: UsageError) -> None:
        """Set a model aside, or end the run if no other is at work."""
        if all(other.is_paused for other in self._roster.seats.values() if other is not seat):
            raise error
        seat.dismiss(str(error))

    def _charge(self, attempt: str, seat: Seat, lost: RequestLost) -> None:
        """Count a lost request as spent. Its prompt is sent once more, if the budget allows."""
        record = seat.lost_request(attempt, str(lost), lost.estimate)
        if attempt not in self._history.lost_requests:
            self._state.record(record)
            _log.warning(f"A request to llm '{seat.name}' is lost, and counts against the limits: {lost}")
            return
        estimate = replace(lost.estimate, fault=f"the request was lost twice: {lost}")
        estimate = replace(estimate, output_tokens=record.tokens - estimate.input_tokens)
        self._end(attempt, seat, estimate, record.usd if seat.model.is_priced else None)
        seat.gave_up(str(lost))

    def _end(self, attempt: str, seat: Seat, failure: Completion, usd: float | None) -> None:
        self._workshop.keep_reply(attempt, failure, seat.model.id, usd, seat.name)
        self._workshop.take_reply(attempt)
