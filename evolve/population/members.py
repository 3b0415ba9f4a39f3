"""The kernels that live on one island, and which of them make way for a newcomer."""

import math
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from evolve.core.records import Candidate
from evolve.core.roles import Role

_MOST_SETTINGS_PER_STRUCTURE = 3
_TIME = attrgetter("time_us")


class Member(NamedTuple):
    """A correct, timed kernel on an island."""

    id: str
    structure: str
    time_us: float
    confirmed: bool
    tags: tuple[str, ...]  # of the idea behind its structure
    candidate: Candidate
    design: str
    times_us: tuple[float, ...] = ()  # by shape, where there are several
    floor_share: float = 0.0  # the floor over its time; 0 if that is unknown, or was beaten

    @property
    def niches(self) -> tuple[str, ...]:
        """The groups of which an island keeps the fastest: each of its tags, and its design."""
        return (*self.tags, self.design)


class Members:
    """An island's kernels, fastest first.

    Leaving an island deletes nothing: the log keeps every candidate.
    """

    founder: Member  # the fastest seed, or else the first member, whether or not it is still here
    _weakest: Member  # the next to leave

    def __init__(self, size: int) -> None:
        self.elite: Member | None = None
        self._size = size
        self._members: list[Member] = []
        self._niches: dict[str, Member] = {}  # the fastest member in each
        self.specialists: list[Member] = []  # the fastest member at each shape, where there are several

    def __iter__(self) -> Iterator[Member]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    @property
    def elite_us(self) -> float:
        """The time to beat; infinite while there is no elite."""
        return self.elite.time_us if self.elite else math.inf

    @property
    def best(self) -> Member:
        """The elite, or the fastest member while none is confirmed."""
        return self.elite or self._members[0]

    def leaders(self) -> list[Member]:
        """Return the fastest setting of each structure, and any other that is the fastest at some shape."""
        fastest = {member.structure: member for member in reversed(self._members)}
        return [
            member
            for member in self._members
            if fastest[member.structure] is member or member in self.specialists
        ]

    def expel(self, candidate: str) -> None:
        """Remove a kernel, if it is a member."""
        self._keep([member for member in self._members if member.id != candidate])

    def fastest_setting(self, structure: str) -> Member | None:
        """Return the fastest member with a structure, if it has one."""
        return next((member for member in self._members if member.structure == structure), None)

    def admit(self, newcomer: Member) -> None:
        """Add a kernel, and drop the weakest if the island is full.

        The elite is kept first, then the best of each shape, design and tag, then the fastest others.
        """
        is_seed = newcomer.candidate.plan.role is Role.SEED
        if not self._members or (is_seed and newcomer.time_us < self.founder.time_us):
            self.founder = newcomer
        if self._has_no_place_for(newcomer):
            return
        self._keep([*[member for member in self._members if member.id != newcomer.id], newcomer])
        settings = [member for member in self._members if member.structure == newcomer.structure]
        surplus = [
            member
            for member in settings[_MOST_SETTINGS_PER_STRUCTURE:]
            if member is not self.elite and member not in self.specialists
        ]
        if len(self._members) - len(surplus) > self._size:
            surplus.append(self._weakest)
        if leaving := {member.id for member in surplus}:
            self._keep([member for member in self._members if member.id not in leaving])

    def _has_no_place_for(self, newcomer: Member) -> bool:
        """Return whether a newcomer would be dropped at once.

        This is a short cut for the usual case, which resuming a long campaign meets again and again.
        """
        if len(self._members) < self._size or newcomer.confirmed or newcomer.time_us < self._weakest.time_us:
            return False
        if any(
            newcomer.times_us[shape] < best.times_us[shape] for shape, best in enumerate(self.specialists)
        ):
            return False
        return all(
            niche in self._niches and self._niches[niche].time_us <= newcomer.time_us
            for niche in newcomer.niches
        )

    def _keep(self, members: list[Member]) -> None:
        """Set the members, and work out the elite, the specialists and the next to leave."""
        self._members = sorted(members, key=_TIME)
        self._niches = {niche: member for member in reversed(self._members) for niche in member.niches}
        self.elite = next((member for member in self._members if member.confirmed), None)
        owners = {member.id for member in self._niches.values()}
        others = [member for member in reversed(self._members) if member is not self.elite] or self._members
        if self._members and self._members[0].times_us:
            shapes = range(len(self._members[0].times_us))
            self.specialists = [
                min(self._members, key=lambda member: member.times_us[shape]) for shape in shapes
            ]
            others = [member for member in others if member not in self.specialists] or others
        if others:
            self._weakest = next((member for member in others if member.id not in owners), others[0])
