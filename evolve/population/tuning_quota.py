"""Schedules an island's mutators that need no LLM: `tune`, and a user's Python ones."""

import random
from collections import Counter, deque

from evolve.config import MutatorSettings, needs_llm
from evolve.core.records import Plan
from evolve.core.roles import Role, role_of
from evolve.population.members import Member, Members
from evolve.population.round_robin import WeightedRoundRobin
from evolve.population.selection import Selector, optimistic_us

_GRACE_TUNES = 4  # a new structure gets this many settings before its rank decides
_GRACE_SLOWDOWN = 1.25  # unless it is this many times slower than the island's best
_FIRST_CREDIT = 4  # at most, for the seeds
_MOST_CREDIT = 100
_RESULTS_KEPT = 24
_GAIN = 1.02  # a try that beats its parent by this factor has won
_USUAL_WIN_RATE = 0.15  # at which the share is that of the weights
_LEAST_SHARE, _MOST_SHARE = 0.25, 2  # times that


class TuningQuota:
    """Limits the attempts of the mutators that need no LLM to their share.

    They earn credit as the LLM's attempts end, and so spend it on the newest kernels. They earn more
    while their tries win, and less while those do not.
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
        self._credit = min(sum(weights.values()), _FIRST_CREDIT)
        self.tunes_per_reply = sum(weights.values()) / llm_weight if llm_weight else 0
        self._wins = deque[bool](maxlen=_RESULTS_KEPT)
        self._tries: Counter[tuple[str, str]] = Counter()  # by mutator and structure
        self._exhausted: set[tuple[str, str]] = set()

    def __contains__(self, mutator: str) -> bool:
        is_built_in = not needs_llm(mutator, MutatorSettings())  # the settings may have dropped it since
        return is_built_in or mutator in self._round_robin

    @property
    def has_credit(self) -> bool:
        return self._credit > 1e-9

    def earn(self) -> None:
        """Add the credit for one kernel of an LLM's."""
        self._credit = min(self._credit + self._share() * self.tunes_per_reply, _MOST_CREDIT)

    def judged(self, gain: float) -> None:
        """Take in a try's gain over its parent. A win earns the next try."""
        self._wins.append(gain >= _GAIN)
        if gain >= _GAIN and self.tunes_per_reply:
            self._credit += 1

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

    def _share(self) -> float:
        """Return the recent win rate over the usual one. A few imagined usual tries steady it."""
        share = (sum(self._wins) / _USUAL_WIN_RATE + _GRACE_TUNES) / (len(self._wins) + _GRACE_TUNES)
        return min(max(share, _LEAST_SHARE), _MOST_SHARE)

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

        def favourite() -> Member:
            return min(usable, key=lambda member: optimistic_us(member, tries(member)))

        is_dry = self._share() <= _LEAST_SHARE  # then other structures get their chance
        parent = new[0] if new else self._select(usable, tries, rng, None if is_dry else favourite)
        return Plan("", self._island, mutator, (parent.id,))
