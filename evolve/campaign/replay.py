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
    """Plays each recorded reply with its own plan and prompt.

    Prompts hold timings, so no new prompt would be the same. The steps of `tune` are played too, because
    later replies edit their results.
    """

    def __init__(self, store: Store, recorded: History) -> None:
        self._store = store
        self._recorded = recorded
        played = (
            plan
            for plan in recorded.plans.values()
            if plan.id in recorded.replies or plan.id in recorded.candidate_by_attempt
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
        parents = [history.candidates[parent] for parent in plan.parents if parent in history.candidates]
        if any(parent.plan.id in history.unfinished for parent in parents):
            return False
        original = self._plans.popleft()
        has_context = plan.earlier is None or plan.earlier in history.plans
        if plan.id not in history.plans and len(parents) == len(plan.parents) and has_context:
            self._play(original, plan, state, recorder)
        return True

    def _play(self, original: Plan, plan: Plan, state: CampaignState, recorder: AttemptRecorder) -> None:
        with state.step():
            if prompt := self._recorded.prompts.get(original.id):
                reply, ended = self._recorded.replies[original.id], self._recorded.outcome(original.id)
                text = state.store.put_text(self._store.text(prompt.text))
                state.record(
                    plan,
                    replace(
                        prompt,
                        attempt=plan.id,
                        text=text,
                        llm=None,
                        continues=prompt.continues and plan.earlier,
                    ),
                )
                recorder.store_reply(
                    plan.id, Completion(self._store.text(reply.text), reply.fault), reply.model
                )
                recorder.apply_reply(plan.id, ended if ended.draft else None)
            else:
                source = self._store.text(self._recorded.candidate_by_attempt[original.id].source)
                state.record(plan, recorder.candidate_or_duplicate(plan, source))


def _renamed(plan: Plan) -> Plan:
    """Return a plan with new ids. They depend only on the old, so a resumed replay knows what it played."""
    earlier = plan.repairs, plan.follows, plan.continues
    repairs, follows, continues = (attempt and digest("replay", attempt) for attempt in earlier)
    return replace(plan, id=digest("replay", plan.id), repairs=repairs, follows=follows, continues=continues)
