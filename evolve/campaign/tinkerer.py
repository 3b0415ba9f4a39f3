"""Makes candidates with no LLM: by `tune`, or by a user's Python mutator."""

import math
import random
from dataclasses import replace

from evolve.campaign.briefing import brief
from evolve.campaign.recorder import AttemptRecorder
from evolve.campaign.state import CampaignState
from evolve.core.errors import UsageError
from evolve.core.limits import SOURCE_BYTES, excess
from evolve.core.records import Candidate, Idea, Plan
from evolve.mutators import Knobs, UnusableReply, check_blocks, clean_idea, propose
from evolve.population import Island
from evolve.utils.plugins import blamed_on

_CALLS_FOR_SOMETHING_NEW = 20


class LocalMutations:
    def __init__(self, state: CampaignState, recorder: AttemptRecorder) -> None:
        self._state = state
        self._history = state.history
        self._recorder = recorder
        self._settings: dict[str, tuple[str, ...]] = {}  # of knobs, by candidate

    def start(self, island: Island) -> Candidate | None:
        """Only a run judges, so other processes need not be kept out while this thinks."""
        rng = self._state.rng("tinker")
        while draft := island.tuning_quota.plan(rng):
            made = self._tune(draft, rng) if draft.mutator == "tune" else self._call(island, draft, rng)
            if made is None:
                island.tuning_quota.give_up(
                    draft.mutator, self._history.candidates[draft.parents[0]].structure
                )
            elif candidate := self._recorder.offer(replace(draft, idea=made[1]), made[0]):
                return candidate
        return None

    def _tune(self, draft: Plan, rng: random.Random) -> tuple[str, Idea] | None:
        parent = self._history.candidates[draft.parents[0]]
        results = {}
        for candidate in self._history.by_structure[parent.structure]:
            if candidate not in self._settings:
                self._settings[candidate] = Knobs(self._state.source_of(candidate)).setting
            verdict = self._history.verdict(candidate)
            results[self._settings[candidate]] = (verdict.time_us or math.inf) if verdict else None
        return propose(self._state.source_of(parent.id), results, self._is_known, rng)

    def _call(self, island: Island, draft: Plan, rng: random.Random) -> tuple[str, Idea] | None:
        reference = island.mutators[draft.mutator].python or ""
        function, given = self._state.plugins.load(reference), brief(self._state, island, draft, rng)
        for _ in range(_CALLS_FOR_SOMETHING_NEW):
            with blamed_on(reference):
                answer = function(given, rng)
            match answer:
                case None:
                    return None
                case str(source):
                    description = f"The mutator {draft.mutator}."
                case (str(source), str(description)):
                    pass
                case _:
                    raise UsageError(
                        f"the plug-in {reference} must return source, (source, idea) or None, "
                        f"not {answer!r:.60}"
                    )
            if too_large := excess(source, SOURCE_BYTES):
                raise UsageError(f"the plug-in {reference}: its kernel {too_large}")
            try:
                check_blocks(self._state.source_of(draft.parents[0]), source)
            except UnusableReply as error:
                raise UsageError(f"the plug-in {reference}: {error}") from None
            if not self._is_known(source):
                return source, clean_idea(description, [draft.mutator])
        return None

    def _is_known(self, source: str) -> bool:
        return self._recorder.twin_of(source) is not None
