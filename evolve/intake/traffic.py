"""Picks the few calls that are timed. Each stands for the calls nearest to it, and weighs what they do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from evolve.intake.forms import CallGroup

_MOST_TIMED = 8
_FOR_A_SAMPLE = 8


@dataclass(eq=False)
class Pick:
    form: CallGroup
    row: int
    weight: int = 0

    @property
    def arguments(self) -> dict[str, float]:
        return {name: column[self.row] for name, column in (self.form.sizes | self.form.numbers).items()}

    @property
    def count(self) -> int:
        return self.form.rows[self.row].count

    @property
    def elements(self) -> int:
        return sum(math.prod(place.tensors[self.row].shape) for place in self.form.places if place.tensors)

    @property
    def is_sampled(self) -> bool:
        return bool(self.form.rows[self.row].samples)

    @property
    def is_empty(self) -> bool:
        return any(column[self.row] == 0 for column in self.form.sizes.values())


def pick(forms: Sequence[CallGroup], *, only_sampled: bool = False) -> list[Pick]:
    """Each form's most frequent call, then those furthest from any timed one. Rare forms are not timed.

    A call with a sample is preferred to one nearby, for it can be timed on real values.
    """
    calls = [[Pick(form, row) for row in range(len(form.rows))] for form in forms]
    calls = [[one for one in group if not one.is_empty] or group for group in calls]
    picks = [
        max(group, key=lambda one: (only_sampled and one.is_sampled, one.count, one.is_sampled))
        for group in calls
    ]
    nearest = {one: first for first, group in zip(picks[:_MOST_TIMED], calls, strict=False) for one in group}
    gaps = {one: _distance(one, other) for one, other in nearest.items()}

    def urgency(one: Pick) -> float:
        preference = _FOR_A_SAMPLE if one.is_sampled else 0 if only_sampled else 1
        return preference * gaps[one] ** 2 * math.log(2 + one.count)

    while len(picks) < _MOST_TIMED and any(map(urgency, gaps)):
        picks.append(new := max(gaps, key=urgency))
        for one in gaps:
            if one.form is new.form and (gap := _distance(one, new)) < gaps[one]:
                nearest[one], gaps[one] = new, gap
    for one, chosen in nearest.items():
        chosen.weight += one.count
    return sorted(picks, key=lambda one: (forms.index(one.form), list(one.arguments.values())))


def _distance(a: Pick, b: Pick) -> float:
    """Sizes count by their ratios. A float such as a scale does not change the work."""
    columns = (one for one in (a.form.sizes | a.form.numbers).values() if isinstance(one[0], int))
    return sum(abs(math.log1p(abs(column[a.row])) - math.log1p(abs(column[b.row]))) for column in columns)
