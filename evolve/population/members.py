"""The kernels that live on one island, and which of them make way for a newcomer."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from evolve.records import Candidate

_SETTINGS_OF_A_STRUCTURE = 3


@dataclass(frozen=True)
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

    def __init__(self, size: int) -> None:
        self._size = size
        self._members: list[Member] = []

    def __iter__(self) -> Iterator[Member]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    @property
    def elite(self) -> Member | None:
        return next((member for member in self._members if member.confirmed), None)

    def leaders(self) -> list[Member]:
        """The fastest setting of each structure."""
        first = {member.structure: member for member in reversed(self._members)}
        return [member for member in self._members if first[member.structure] is member]

    def expel(self, candidate: str) -> None:
        self._members = [member for member in self._members if member.id != candidate]

    def admit(self, newcomer: Member) -> None:
        """The elite stays, then the best of each tag niche, then the fastest others."""
        others = (member for member in self._members if member.id != newcomer.id)
        self._members = sorted([*others, newcomer], key=lambda member: member.time_us)
        elite = self.elite
        owners = {tag: member.id for member in reversed(self._members) for tag in member.tags}
        niche_owners = set(owners.values())
        settings: Counter[str] = Counter()
        eligible = []
        for member in self._members:
            settings[member.structure] += 1
            if member is elite or settings[member.structure] <= _SETTINGS_OF_A_STRUCTURE:
                eligible.append(member)
        eligible.sort(key=lambda member: (member is not elite, member.id not in niche_owners))
        self._members = sorted(eligible[: self._size], key=lambda member: member.time_us)
