"""Schedules an island's mutators that need no LLM: `tune`, and a user's Python ones."""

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
_MOST_CREDIT = 100


class TuningQuota:
    """Limits the attempts of the mutators that need no LLM to their share.

    They earn credit as the LLM's attempts end, and so spend it on the newest kernels.
    """

    def __init__(
        self, island: str, mutators: dict[str, MutatorSettings], members: Members, select: Selector
    ) -> None:
        weights = {name: mutator.weight for name, mutator in mutators.items() if not needs_llm(name, mutator)}
        llm_weight = sum(mutator.weight for name, mutator in mutators.items() if name not in weights)
        self._island = island
        self._members = members
        self._select = select
        self._round_robin = WeightedRoundRobin(weights)
        self._credit = sum(weights.values())
        self.tunes_per_reply = self._credit / llm_weight if llm_weight else 0
        self._tries: Counter[tuple[str, str]] = Counter()  # by mutator and structure
        self._exhausted: set[tuple[str, str]] = set()

    def __contains__(self, mutator: str) -> bool:
        is_built_in = not needs_llm(mutator, MutatorSettings())  # the settings may have dropped it since
        return is_built_in or mutator in self._round_robin

    @property
    def has_credit(self) -> bool:
        return self._credit > 1e-9

    def earn(self) -> None:
        """Add the credit for one finished attempt of an LLM."""
        self._credit = min(self._credit + self.tunes_per_reply, _MOST_CREDIT)

    def started(self, plan: Plan, parent: Member | None) -> None:
        """Spend the credit for one attempt."""
        self._round_robin.advance(plan.mutator)
        self._credit = max(self._credit - 1, -1)
        if parent:
            self._tries[plan.mutator, parent.structure] += 1

    def give_up(self, mutator: str, structure: str) -> None:
        """Stop offering a structure to a mutator for this run, since it has nothing new for it."""
        self._exhausted.add((mutator, structure))

    def plan(self, rng: random.Random) -> Plan | None:
        """Return a plan, still without its id, or None if nothing is left to try."""
        return next(filter(None, (self._plan_with(name, rng) for name in self._round_robin.order())), None)

    def _plan_with(self, mutator: str, rng: random.Random) -> Plan | None:
        def tries(member: Member) -> int:
            return self._tries[mutator, member.structure]

        leaders = self._members.leaders()
        usable = [member for member in leaders if (mutator, member.structure) not in self._exhausted]
        new: list[Member] = []
        if role_of(mutator) is Role.TUNE:
            usable = [member for member in usable if member.candidate.tunable]
            near = (member for member in usable if member.time_us <= _GRACE_SLOWDOWN * leaders[0].time_us)
            new = [member for member in near if tries(member) < _GRACE_TUNES]
        if not usable:
            return None
        parent = new[0] if new else self._select(usable, tries, rng)
        return Plan("", self._island, mutator, (parent.id,))
