"""Chooses among names in proportion to their weights."""

from collections.abc import Mapping

_LONGEST_BACKLOG = 40  # choices


class WeightedRoundRobin:
    """Chooses the name that is furthest behind its share, which is exact even for small numbers.

    A backlog is capped, so that a name that joins an old campaign is not the only choice until it catches up.
    """

    def __init__(self, weights: Mapping[str, float]) -> None:
        self._strides = {name: sum(weights.values()) / weight for name, weight in weights.items()}
        # Each starts half a stride in, or every name would have a turn before any had a second.
        self._due = {name: stride / 2 for name, stride in self._strides.items()}
        self._earliest = 0.0

    def __contains__(self, name: str) -> bool:
        return name in self._due

    def order(self) -> list[str]:
        """Return the names, starting with the one that is furthest behind."""
        return sorted(self._due, key=lambda name: max(self._due[name], self._earliest))

    def advance(self, name: str) -> None:
        """Record that a name was chosen."""
        if name in self._due:
            due = max(self._due[name], self._earliest)
            if due - _LONGEST_BACKLOG > self._earliest:
                self._earliest = due - _LONGEST_BACKLOG
            self._due[name] = due + self._strides[name]
