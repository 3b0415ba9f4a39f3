"""How an island searches: which parent an idea goes to, and what may start beside what is under way."""

from dataclasses import dataclass

from evolve.config import MutatorSettings
from evolve.core.roles import Role
from evolve.population.members import Member, Members

_ROUND = MutatorSettings().ideas * MutatorSettings().branches  # attempts, where the playbook gives the ideas


@dataclass(frozen=True)
class IslandActivity:
    busy: bool  # an attempt waits for its reply or its verdict
    ideas_wait: bool
    repairs_wait: bool


class Strategy:
    """`evolve`: any member can be a parent, and nothing waits for anything."""

    shares = True  # it looks at what won elsewhere

    def __init__(self, members: Members, *, ideates: bool) -> None:
        self._members = members
        self._ideates = ideates

    def permits(self, role: Role, now: IslandActivity) -> bool:
        return True

    def parent(self, proposed: Member | None) -> Member | None:
        """`proposed` is the kernel that the idea was made for, if any. None leaves it to the selector."""
        return proposed

    def started(self, parent: Member) -> None:
        """An idea's implementation has begun."""


class Climb(Strategy):
    """One change at a time, always to the elite, which it replaces only if it is confirmed as faster."""

    def permits(self, role: Role, now: IslandActivity) -> bool:
        return role is not Role.CROSSOVER and not now.busy

    def parent(self, proposed: Member | None) -> Member:
        return self._members.best


class SampleFromSeed(Strategy):
    """Every attempt starts from the seed."""

    shares = False

    def permits(self, role: Role, now: IslandActivity) -> bool:
        return role is not Role.CROSSOVER

    def parent(self, proposed: Member | None) -> Member:
        return self._members.founder


class Rounds(Strategy):
    """Ideas, then all of their branches; the best kernel then starts the next round."""

    _left = 0
    _parent: Member

    def permits(self, role: Role, now: IslandActivity) -> bool:
        between_rounds = not now.busy and not now.repairs_wait
        match role:
            case Role.CROSSOVER:
                return False
            case Role.REPAIR:
                return True
            case Role.IDEATE:
                return between_rounds
        return now.ideas_wait or (not self._ideates and (self._left > 0 or between_rounds))

    def parent(self, proposed: Member | None) -> Member:
        return proposed or (self._parent if self._left else self._members.best)

    def started(self, parent: Member) -> None:
        if not self._ideates:
            if not self._left:
                self._left, self._parent = _ROUND, parent
            self._left -= 1


STRATEGIES = {"evolve": Strategy, "rounds": Rounds, "climb": Climb, "sample": SampleFromSeed}
