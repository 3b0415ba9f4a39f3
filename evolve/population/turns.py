"""An island's conversations: the attempts in flight, and the turns that may come next.

Each turn is an attempt of its own, so it is logged, budgeted and resumed like any other. A `repair` takes a
failure back to the model. A `refine` takes back a timing, or the result of a tool.
"""

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from evolve.config import MutatorSettings
from evolve.core.outcomes import Outcome
from evolve.core.records import Attempt, Plan, Tool
from evolve.core.roles import Role
from evolve.population.ideas import briefs

_TURNS_KEPT = 8  # in each role; a further one displaces the oldest
_FAILURES = (Outcome.REJECTED, Outcome.UNUSABLE)


@dataclass(slots=True)
class Turn:
    """A plan, with what is known of its conversation."""

    plan: Plan
    llm: str | None = None
    is_external: bool = False  # `ask` wrote its prompt
    is_repairable: bool = True  # a blocked or lost request is not
    tool: Tool | None = None  # that the latest reply asked for

    @property
    def needs_diagnosis(self) -> bool:
        """Whether it waits for its kernel's diagnosis. A model that asked for less gets that sooner."""
        return self.tool in (None, Tool.PROFILE)


class Conversations:
    """Holds the attempts in flight, and queues the turn that each one's end leads to."""

    def __init__(self, island: str, mutators: dict[Role, tuple[str, MutatorSettings]]) -> None:
        self.in_flight: dict[str, Turn] = {}  # by attempt
        self._island = island
        self._mutators = mutators
        self._waiting = {role: deque[Turn](maxlen=_TURNS_KEPT) for role in (Role.REPAIR, Role.REFINE)}

    def waiting(self, role: Role, other_llms: Collection[str] = ()) -> Iterator[Turn]:
        """Yield the turns that wait in a role, the latest first, but for the conversations of other LLMs."""
        return (turn for turn in reversed(self._waiting[role]) if turn.llm not in other_llms)

    def after(self, attempt: str) -> Plan | None:
        """Return the plan that waits to continue an attempt, if any."""
        plans = (turn.plan for turns in self._waiting.values() for turn in turns)
        return next((plan for plan in plans if plan.earlier == attempt), None)

    def may_repair(self, plan: Plan) -> bool:
        """Return whether a failure of this attempt would get a repair."""
        return Role.REPAIR in self._mutators and plan.repair_depth < self._mutators[Role.REPAIR][1].tries

    def may_refine(self, plan: Plan) -> bool:
        """Return whether this attempt's conversation has a turn left for a timing."""
        return Role.REFINE in self._mutators and plan.turn < self._mutators[Role.REFINE][1].turns

    def may_build(self, plan: Plan) -> bool:
        """Return whether this attempt's conversation has a turn left for the result of `build`."""
        return Role.REFINE in self._mutators and plan.builds < self._mutators[Role.REFINE][1].turns

    def started(self, plan: Plan) -> None:
        """Record that an attempt with a prompt has begun."""
        self.in_flight[plan.id] = Turn(plan)
        for turns in self._waiting.values() if plan.earlier else ():
            for turn in [turn for turn in turns if turn.plan.earlier == plan.earlier]:
                turns.remove(turn)

    def finished(self, plan: Plan, attempt: Attempt) -> None:
        """Queue the next turn of an attempt that has ended, if it may have one."""
        turn = self.in_flight.pop(plan.id, None) or Turn(plan)
        if attempt.outcome in _FAILURES:
            if turn.is_repairable and self.may_repair(plan):
                draft = self._next(Role.REPAIR, turn.plan, attempt)
                draft = replace(draft, repairs=plan.id, repair_depth=plan.repair_depth + 1)
                self._waiting[Role.REPAIR].append(Turn(draft, turn.llm))
        elif attempt.outcome is Outcome.BUILT and self.may_build(plan):
            draft = self._next(Role.REFINE, turn.plan, attempt)
            self._waiting[Role.REFINE].append(Turn(replace(draft, continues=plan.id, builds=plan.builds + 1)))
        elif self.may_refine(plan) and not plan.added and _has_result_to_discuss(turn, attempt):
            draft = self._next(Role.REFINE, turn.plan, attempt)
            draft = replace(draft, idea=briefs.REMOVE_BOTTLENECK, continues=plan.id, turn=plan.turn + 1)
            self._waiting[Role.REFINE].append(Turn(draft, turn.llm, tool=turn.tool))

    def _next(self, role: Role, plan: Plan, attempt: Attempt) -> Plan:
        """Return a plan on the attempt's kernel, or if it left none, on its parents."""
        return Plan(
            id="",
            island=self._island,
            mutator=self._mutators[role][0],
            parents=(attempt.candidate,) if attempt.candidate else plan.parents,
            idea=plan.idea,
            turn=plan.turn,
            builds=0 if attempt.candidate else plan.builds,
            keeps_idea=plan.keeps_idea and not attempt.candidate,
            resumes_design=plan.is_new_design and not attempt.candidate,
            on_draft=attempt.draft is not None,
        )


def _has_result_to_discuss(turn: Turn, attempt: Attempt) -> bool:
    """Return whether a tool was called, a kernel won, or this is a conversation's first timing."""
    if attempt.outcome is Outcome.CORRECT:
        return turn.tool is not None or turn.plan.turn == 0
    return attempt.outcome is Outcome.IMPROVED
