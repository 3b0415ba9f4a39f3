"""An island's mutators that need no LLM: `tune`, and a user's Python ones."""

import random
from collections import Counter

from evolve.config import MutatorSettings, needs_llm
from evolve.core.records import Plan
from evolve.core.roles import Role, role_of
from evolve.population.members import Member, Members
from evolve.population.round_robin import WeightedRoundRobin
from evolve.population.selection import Selector

_GRACE_TUNES = 4  # a new structure gets this many settings before its rank decides
_GRACE_SLOWDOWN = 2  # unless it is this many times slower than the island's best
_MOST_TURNS_SAVED = 100


class TuningQuota:
    """They earn their turns as the LLM's attempts end, and so spend them on the newest kernels."""

    def __init__(
        self, island: str, mutators: dict[str, MutatorSettings], members: Members, select: Selector
    ) -> None:
        own = {name: one.weight for name, one in mutators.items() if not needs_llm(name, one)}
        others = sum(one.weight for name, one in mutators.items() if name not in own)
        self._island = island
        self._members = members
        self._select = select
        self._turns = WeightedRoundRobin(own)
        self._saved = sum(own.values())
        self.tunes_per_reply = self._saved / others if others else 0  # turns for each attempt with a prompt
        self._tries: Counter[tuple[str, str]] = Counter()  # by mutator and structure
        self._exhausted: set[tuple[str, str]] = set()

    def __contains__(self, mutator: str) -> bool:
        is_built_in = not needs_llm(mutator, MutatorSettings())  # the settings may have dropped it since
        return is_built_in or mutator in self._turns

    @property
    def has_turns(self) -> bool:
        return self._saved > 1e-9

    def earn(self) -> None:
        self._saved = min(self._saved + self.tunes_per_reply, _MOST_TURNS_SAVED)

    def started(self, plan: Plan, parent: Member | None) -> None:
        self._turns.took(plan.mutator)
        self._saved = max(self._saved - 1, -1)
        if parent:
            self._tries[plan.mutator, parent.structure] += 1

    def give_up(self, mutator: str, structure: str) -> None:
        """For the rest of this run, the mutator has nothing new to make of that structure."""
        self._exhausted.add((mutator, structure))

    def plan(self, rng: random.Random) -> Plan | None:
        return next(filter(None, (self._plan_with(name, rng) for name in self._turns.order())), None)

    def _plan_with(self, mutator: str, rng: random.Random) -> Plan | None:
        def tries(member: Member) -> int:
            return self._tries[mutator, member.structure]

        leaders = self._members.leaders()
        usable = [one for one in leaders if (mutator, one.structure) not in self._exhausted]
        new: list[Member] = []
        if role_of(mutator) is Role.TUNE:
            usable = [one for one in usable if one.candidate.tunable]
            near = (one for one in usable if one.time_us <= _GRACE_SLOWDOWN * leaders[0].time_us)
            new = [one for one in near if tries(one) < _GRACE_TUNES]
        if not usable:
            return None
        parent = new[0] if new else self._select(usable, tries, rng)
        return Plan("", self._island, mutator, (parent.id,))
