"""The search strategies: which parent an idea goes to, and what may start while others are in flight."""

from dataclasses import dataclass

from evolve.core.roles import Role
from evolve.population.members import Member, Members

_ATTEMPTS_PER_ROUND = 6  # with the playbook's ideas


@dataclass(frozen=True)
class IslandActivity:
    """What an island has in flight and in its queue."""

    busy: bool  # an attempt waits for its reply or its verdict
    ideas_wait: bool
    repairs_wait: bool


class Strategy:
    """The default strategy, `evolve`: any member can be a parent, and no attempt waits for another."""

    shows_others = True  # its prompts show what became of other kernels

    def __init__(self, members: Members, *, ideates: bool) -> None:
        self._members = members
        self._ideates = ideates

    def permits(self, role: Role, activity: IslandActivity) -> bool:
        """Return whether a mutator in this role may start now."""
        return True

    def parent(self, proposed: Member | None) -> Member | None:
        """Return the parent, or None to leave it to the selector.

        `proposed` is the kernel that the idea was made for, if any.
        """
        return proposed

    def started(self, parent: Member) -> None:
        """Record that an idea's implementation has begun."""


class Climb(Strategy):
    """Hill climbing: makes one change at a time, always to the elite."""

    def permits(self, role: Role, activity: IslandActivity) -> bool:
        return role is not Role.CROSSOVER and not activity.busy

    def parent(self, proposed: Member | None) -> Member:
        return self._members.best


class SampleFromSeed(Strategy):
    """Repeated sampling: starts every attempt from the seed."""

    shows_others = False

    def permits(self, role: Role, activity: IslandActivity) -> bool:
        return role is not Role.CROSSOVER

    def parent(self, proposed: Member | None) -> Member:
        return self._members.founder


class Rounds(Strategy):
    """Asks for ideas and implements all of their branches. The best kernel then starts the next round."""

    _left = 0
    _parent: Member

    def permits(self, role: Role, activity: IslandActivity) -> bool:
        between_rounds = not activity.busy and not activity.repairs_wait
        match role:
            case Role.CROSSOVER:
                return False
            case Role.REPAIR:
                return True
            case Role.IDEATE:
                return between_rounds
        return activity.ideas_wait or (not self._ideates and (self._left > 0 or between_rounds))

    def parent(self, proposed: Member | None) -> Member:
        return proposed or (self._parent if self._left else self._members.best)

    def started(self, parent: Member) -> None:
        if not self._ideates:
            if not self._left:
                self._left, self._parent = _ATTEMPTS_PER_ROUND, parent
            self._left -= 1


STRATEGIES = {"evolve": Strategy, "rounds": Rounds, "climb": Climb, "sample": SampleFromSeed}
