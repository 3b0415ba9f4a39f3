"""Shares out turns by weight."""

from collections.abc import Mapping

_LONGEST_ARREARS = 40  # turns


class WeightedRoundRobin:
    """Whoever is furthest behind its share goes next, which is exact even for small numbers.

    Arrears lapse, so that a newcomer to an old campaign does not take every turn until it has caught up.
    """

    def __init__(self, weights: Mapping[str, float]) -> None:
        self._strides = {name: sum(weights.values()) / weight for name, weight in weights.items()}
        self._due = dict.fromkeys(weights, 0.0)
        self._earliest = 0.0

    def __contains__(self, name: str) -> bool:
        return name in self._due

    def order(self) -> list[str]:
        return sorted(self._due, key=lambda name: max(self._due[name], self._earliest))

    def took(self, name: str) -> None:
        if name in self._due:
            due = max(self._due[name], self._earliest)
            if due - _LONGEST_ARREARS > self._earliest:
                self._earliest = due - _LONGEST_ARREARS
            self._due[name] = due + self._strides[name]
