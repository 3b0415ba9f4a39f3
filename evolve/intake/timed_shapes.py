"""Picks the few calls that are timed. Each is weighted by the number of calls that are nearest to it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from evolve.intake.call_groups import CallGroup

_MAX_TIMED = 8
_SAMPLE_PREFERENCE = 8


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


def pick_timed(groups: Sequence[CallGroup], *, only_sampled: bool = False) -> list[CallShape]:
    """Return the calls to time: each group's most frequent, then those furthest from any timed one.

    Rare groups are not timed. A call with a sample is preferred to one nearby, because it can be timed on
    real values.
    """
    calls = [[CallShape(group, index) for index in range(len(group.calls))] for group in groups]
    calls = [[call for call in members if not call.is_empty] or members for members in calls]
    timed = [
        max(members, key=lambda call: (only_sampled and call.is_sampled, call.count, call.is_sampled))
        for members in calls
    ]
    nearest = {
        call: first for first, members in zip(timed[:_MAX_TIMED], calls, strict=False) for call in members
    }
    gaps = {call: _distance(call, other) for call, other in nearest.items()}

    def priority(call: CallShape) -> float:
        preference = _SAMPLE_PREFERENCE if call.is_sampled else 0 if only_sampled else 1
        return preference * gaps[call] ** 2 * math.log(2 + call.count)

    while len(timed) < _MAX_TIMED and any(map(priority, gaps)):
        timed.append(new := max(gaps, key=priority))
        for call in gaps:
            if call.group is new.group and (gap := _distance(call, new)) < gaps[call]:
                nearest[call], gaps[call] = new, gap
    for call, chosen in nearest.items():
        chosen.weight += call.count
    return sorted(timed, key=lambda call: (groups.index(call.group), list(call.arguments.values())))


def _distance(a: CallShape, b: CallShape) -> float:
    """Return how far apart two calls' sizes are, by ratio. A float such as a scale does not count."""
    columns = (column for column in (a.group.sizes | a.group.numbers).values() if isinstance(column[0], int))
    return sum(abs(math.log1p(abs(column[a.index])) - math.log1p(abs(column[b.index]))) for column in columns)
