"""Picks the waiting turns that deserve a reply. A conversation whose kernel has fallen behind gets none."""

from collections.abc import Collection
from dataclasses import replace

from evolve.core.records import Plan
from evolve.core.roles import Role
from evolve.population.ideas.idea_stats import IdeaStats
from evolve.population.members import Member, Members
from evolve.population.selection import ParentPicker
from evolve.population.turns import Conversations, Turn

# A kernel's timing goes back to its model if the kernel may yet come within this factor of the best.
_REACH, _REACH_IF_ASKED = 1.03, 1.2
_REACH_IF_FAILED = 1.1  # the same for a failure, going by its parent


class TurnPicker:
    """Chooses among an island's waiting turns. Those of `other_llms` are left for them."""

    def __init__(
        self,
        conversations: Conversations,
        members: Members,
        parents: ParentPicker,
        idea_stats: IdeaStats,
        diagnosed: Collection[str],
    ) -> None:
        self._conversations = conversations
        self._members = members
        self._parents = parents
        self._idea_stats = idea_stats
        self._diagnosed = diagnosed  # structures

    def repair(self, other_llms: Collection[str], *, is_greedy: bool) -> Plan | None:
        """Return the plan to repair the latest failure. A greedy search passes over outdated ones."""
        plans = (turn.plan for turn in self._conversations.waiting(Role.REPAIR, other_llms))
        return next((plan for plan in plans if not (is_greedy and self._is_outdated(plan))), None)

    def refinement(self, other_llms: Collection[str], *, waits_for_diagnosis: bool) -> Plan | None:
        """Return the next turn for the most promising kernel, at its fastest setting."""
        for turn, member in self._worth_refining(other_llms):
            if not (waits_for_diagnosis and turn.needs_diagnosis) or member.structure in self._diagnosed:
                return replace(turn.plan, parents=(member.id,))
        return None

    def to_diagnose(self) -> list[Member]:
        """Return the kernels that prompts will soon show, and whose structure has no diagnosis yet."""
        waiting = [member for turn, member in self._worth_refining(()) if turn.needs_diagnosis]
        kernels = [self._members.best, *waiting] if self._members else []
        return [member for member in kernels if member.structure not in self._diagnosed]

    def _is_outdated(self, repair: Plan) -> bool:
        """Return whether a failure is of a change to a kernel that no longer competes. A user's never is."""
        trial = self._idea_stats.trial_of(repair.repairs or "")
        if not trial or trial.plan.is_new_design or trial.plan.added or trial.plan.keeps_idea:
            return False
        return not self._within_reach(trial.base, _REACH_IF_FAILED)

    def _worth_refining(self, other_llms: Collection[str]) -> list[tuple[Turn, Member]]:
        """Return the timed kernels whose conversations deserve another turn, the most promising first."""
        worthy = []
        for turn in self._conversations.waiting(Role.REFINE, other_llms):
            if not turn.plan.on_draft:  # `tell` hands those out itself
                structure = self._idea_stats.structure_of(turn.plan.parents[0])
                if member := self._within_reach(structure, _REACH_IF_ASKED if turn.tool else _REACH):
                    worthy.append((turn, member))
        return sorted(worthy, key=lambda pair: self._parents.hoped_us(pair[1]))

    def _within_reach(self, structure: str, factor: float) -> Member | None:
        """Return a structure's fastest setting, if that may yet come within a factor of the leader."""
        member = self._members.fastest_setting(structure)
        is_near = member and self._parents.hoped_us(member) <= factor * self._parents.leader().time_us
        return member if is_near else None
