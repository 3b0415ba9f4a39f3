"""The kernels that live on one island, and which of them make way for a newcomer."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from evolve.records import SEED, Candidate

_SETTINGS_OF_A_STRUCTURE = 3
_TIME = attrgetter("time_us")


@dataclass(frozen=True, slots=True)
class Member:
    candidate: Candidate
    time_us: float
    confirmed: bool
    tags: tuple[str, ...]  # of the idea behind its structure

    @property
    def id(self) -> str:
        return self.candidate.id

    @property
    def structure(self) -> str:
        return self.candidate.structure


class Members:
    """Fastest first. Leaving an island deletes nothing: the log keeps every candidate."""

    founder: Member  # the fastest seed, or else the first member, whether or not it is still here

    def __init__(self, size: int) -> None:
        self.elite: Member | None = None
        self._size = size
        self._members: list[Member] = []
        self._niches: dict[str, Member] = {}  # the fastest member with each tag

    def __iter__(self) -> Iterator[Member]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    @property
    def best(self) -> Member:
        return self.elite or self._members[0]

    def leaders(self) -> list[Member]:
        """The fastest setting of each structure."""
        first = {member.structure: member for member in reversed(self._members)}
        return [member for member in self._members if first[member.structure] is member]

    def expel(self, candidate: str) -> None:
        self._keep([member for member in self._members if member.id != candidate])

    def restart(self, founder: Member) -> None:
        self._keep([founder])

    def admit(self, newcomer: Member) -> None:
        """The elite stays, then the best of each tag niche, then the fastest others."""
        is_seed = newcomer.candidate.plan.mutator == SEED
        if not self._members or (is_seed and newcomer.time_us < self.founder.time_us):
            self.founder = newcomer
        if self._has_no_place_for(newcomer):
            return
        self._keep([*(member for member in self._members if member.id != newcomer.id), newcomer])
        owners = {member.id for member in self._niches.values()}
        settings: dict[str, int] = {}
        eligible = []
        for member in self._members:
            count = settings[member.structure] = settings.get(member.structure, 0) + 1
            if member is self.elite or count <= _SETTINGS_OF_A_STRUCTURE:
                eligible.append(member)
        eligible.sort(key=lambda member: (member is not self.elite, member.id not in owners))
        self._keep(eligible[: self._size])

    def _has_no_place_for(self, newcomer: Member) -> bool:
        """A short cut for the usual case, which a long campaign's resume meets for nearly every candidate."""
        if len(self._members) < self._size or newcomer.confirmed:
            return False
        niches, owners = self._niches, {id(member) for member in self._niches.values()}
        if any(tag not in niches or newcomer.time_us < niches[tag].time_us for tag in newcomer.tags):
            return False
        others = (member for member in reversed(self._members) if id(member) not in owners)
        return newcomer.time_us >= next(others, newcomer).time_us

    def _keep(self, members: list[Member]) -> None:
        self._members = sorted(members, key=_TIME)
        self._niches = {tag: member for member in reversed(self._members) for tag in member.tags}
        self.elite = next((member for member in self._members if member.confirmed), None)
