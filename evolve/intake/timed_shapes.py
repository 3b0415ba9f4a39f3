"""Picks the few calls that are timed. Each is weighted by the number of calls that are nearest to it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from evolve.intake.call_groups import CallGroup

_MAX_TIMED = 8
_SAMPLE_PREFERENCE = 8


class Timeable(Protocol):
    """The calls that were made with the same sizes."""

    weight: int  # `pick_timed` sets it

    @property
    def arguments(self) -> Mapping[str, Any]: ...

    @property
    def count(self) -> int: ...

    @property
    def is_sampled(self) -> bool: ...

    @property
    def is_empty(self) -> bool: ...


Call = TypeVar("Call", bound=Timeable)


@dataclass(eq=False)
class CallShape:
    """One call of a group, as a shape of the problem."""

    group: CallGroup
    index: int
    weight: int = 0

    @property
    def arguments(self) -> dict[str, float]:
        return {name: column[self.index] for name, column in (self.group.sizes | self.group.numbers).items()}

    @property
    def count(self) -> int:
        return self.group.calls[self.index].count

    @property
    def elements(self) -> int:
        return sum(math.prod(arg.tensors[self.index].shape) for arg in self.group.args if arg.tensors)

    @property
    def is_sampled(self) -> bool:
        return bool(self.group.calls[self.index].samples)

    @property
    def is_empty(self) -> bool:
        return any(column[self.index] == 0 for column in self.group.sizes.values())


def shapes_of(groups: Sequence[CallGroup]) -> list[list[CallShape]]:
    """Return the calls of each group."""
    return [[CallShape(group, index) for index in range(len(group.calls))] for group in groups]


def pick_timed(groups: Sequence[Sequence[Call]], *, only_sampled: bool = False) -> list[Call]:
    """Return the calls to time: each group's most frequent, then those furthest from any timed one.

    Rare groups are not timed. A call with a sample is preferred to one nearby, because it can be timed on
    real values.
    """
    calls = [[call for call in members if not call.is_empty] or members for members in groups]
    group_of = {call: number for number, members in enumerate(calls) for call in members}
    timed = [
        max(members, key=lambda call: (only_sampled and call.is_sampled, call.count, call.is_sampled))
        for members in calls
    ]
    nearest = {
        call: first for first, members in zip(timed[:_MAX_TIMED], calls, strict=False) for call in members
    }
    gaps = {call: _distance(call, other) for call, other in nearest.items()}

    def priority(call: Call) -> float:
        preference = _SAMPLE_PREFERENCE if call.is_sampled else 0 if only_sampled else 1
        return preference * gaps[call] ** 2 * math.log(2 + call.count)

    while len(timed) < _MAX_TIMED and any(map(priority, gaps)):
        timed.append(new := max(gaps, key=priority))
        for call in gaps:
            if group_of[call] == group_of[new] and (gap := _distance(call, new)) < gaps[call]:
                nearest[call], gaps[call] = new, gap
    for call, chosen in nearest.items():
        chosen.weight += call.count
    return sorted(timed, key=lambda call: (group_of[call], list(call.arguments.values())))


def _distance(a: Timeable, b: Timeable) -> float:
    """Return how far apart two calls' sizes are, by ratio. A float such as a scale does not count."""
    pairs = zip(a.arguments.values(), b.arguments.values(), strict=True)
    sizes = ((first, second) for first, second in pairs if isinstance(first, int) and isinstance(second, int))
    return sum(abs(math.log1p(abs(first)) - math.log1p(abs(second))) for first, second in sizes)
