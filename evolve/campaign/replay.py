"""Plays a recorded campaign's attempts into another, where they are patched and judged afresh."""

from collections import deque
from dataclasses import replace

from evolve.campaign.recorder import AttemptRecorder
from evolve.campaign.state import CampaignState
from evolve.core.records import Plan
from evolve.core.roles import Role
from evolve.core.source import digest
from evolve.llm import Completion
from evolve.store import History, Store


class Replay:
    """Each reply keeps its own plan and prompt, for prompts hold timings, and no new one would be the same.

    The steps of `tune` are played too, for later replies edit their results.
    """

    def __init__(self, store: Store, recorded: History) -> None:
        self._store = store
        self._recorded = recorded
        played = (
            one
            for one in recorded.plans.values()
            if one.id in recorded.replies or one.id in recorded.products
        )
        self._plans = deque(plan for plan in played if plan.role is not Role.SEED)

    @property
    def is_over(self) -> bool:
        return not self._plans

    def step(self, state: CampaignState, recorder: AttemptRecorder) -> bool:
        """Play the next attempt, unless there is none or its parent still waits for a verdict."""
        if not self._plans:
            return False
        history, plan = state.history, _renamed(self._plans[0])
        parents = [history.candidates[one] for one in plan.parents if one in history.candidates]
        if any(parent.plan.id in history.unfinished for parent in parents):
            return False
        original = self._plans.popleft()
        if plan.id not in history.plans and len(parents) == len(plan.parents):
            self._play(original, plan, state, recorder)
        return True

    def _play(self, original: Plan, plan: Plan, state: CampaignState, recorder: AttemptRecorder) -> None:
        with state.step():
            if reply := self._recorded.replies.get(original.id):
                prompt = self._recorded.prompts[original.id]
                text = state.store.put_text(self._store.text(prompt.text))
                state.record(plan, replace(prompt, attempt=plan.id, text=text, llm=None))
                recorder.store_reply(
                    plan.id, Completion(self._store.text(reply.text), reply.fault), reply.model
                )
                recorder.apply_reply(plan.id)
            else:
                source = self._store.text(self._recorded.products[original.id].source)
                state.record(plan, recorder.candidate_or_duplicate(plan, source))


def _renamed(plan: Plan) -> Plan:
    """Its new id depends on the old alone, so a resumed replay knows what it has played."""
    repairs, follows = (one and digest("replay", one) for one in (plan.repairs, plan.follows))
    return replace(plan, id=digest("replay", plan.id), repairs=repairs, follows=follows)
