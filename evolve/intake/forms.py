"""Sorts calls into forms. Within a form, they differ only in sizes and in numbers."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch.utils._pytree import tree_leaves, tree_map

from evolve.intake.binding import Row
from evolve.intake.terms import StrideRules, Term
from evolve.problems.recording.calls import Items, Leaf, RecordedTensor
from evolve.problems.recording.values import Values

Column = tuple[float, ...]  # one quantity, over a form's calls
_LARGEST_MULTIPLE = 8


@dataclass
class ArgumentLeaf:
    """One leaf of the arguments, over a form's calls."""

    name: str
    leaves: list[Leaf]
    layouts: list[StrideRules] = field(default_factory=list)  # those that fit them all, if they are tensors
    shape: list[Term] = field(default_factory=list)
    formula: str | None = None  # of a number that varies

    @cached_property
    def tensors(self) -> list[RecordedTensor]:
        """For when the form has all of its calls."""
        return [leaf for leaf in self.leaves if isinstance(leaf, RecordedTensor)]

    @property
    def strides(self) -> list[Term]:
        return self.layouts[0].strides(self.shape, Term(1))


class CallGroup:
    def __init__(self, names: Sequence[str], first: Row) -> None:
        self.rows = [first]
        self.places = [
            ArgumentLeaf(name, [leaf], StrideRules.options(leaf) if isinstance(leaf, RecordedTensor) else [])
            for name, leaf in zip(_leaf_names(names, first), tree_leaves(first.nodes), strict=True)
        ]
        self.sizes: dict[str, Column] = {}  # the dimensions that vary, but for those that follow from others
        self.numbers: dict[str, Column] = {}  # the scalars that do

    def take(self, row: Row) -> bool:
        """Add a call of the same outline, unless its strides follow other rules."""
        pairs = list(zip(self.places, tree_leaves(row.nodes), strict=True))
        layouts = [
            [one for one in place.layouts if one.fits(leaf)] if isinstance(leaf, RecordedTensor) else []
            for place, leaf in pairs
        ]
        if any(place.layouts and not left for place, left in zip(self.places, layouts, strict=True)):
            return False
        self.rows.append(row)
        for (place, leaf), left in zip(pairs, layouts, strict=True):
            place.leaves.append(leaf)
            place.layouts = left
        return True

    def values_at(self, place: ArgumentLeaf) -> list[Values | None]:
        """What each call's tensor was like."""
        number = next(number for number, one in enumerate(self.places) if one is place)
        return [row.values[number] for row in self.rows]

    @property
    def loose_integers(self) -> list[str]:
        """Those that vary by no rule. Sizes cannot be chosen freely beside them."""
        return [name for name, column in self.numbers.items() if isinstance(column[0], int)]

    def name_what_varies(self, taken: dict[str, tuple[float, float]]) -> None:
        """`taken` holds the names of other forms' sizes, each with its bounds, and gains this form's."""
        tensors = [place for place in self.places if place.tensors]
        columns = {
            (place.name, axis): column
            for place in tensors
            for axis, column in enumerate(zip(*(one.shape for one in place.tensors), strict=True))
        }
        known: dict[Column, Term] = {}
        for (name, axis), column in sorted(columns.items(), key=lambda item: sum(item[1])):
            if _term(column, known) is None:
                known[column] = Term(1, (self._new_size(f"{name}_dim{axis}", column, taken),))
        for place in tensors:
            terms = (_term(columns[place.name, axis], known) for axis in range(len(place.tensors[0].shape)))
            place.shape = list(filter(None, terms))
        for place in tensors:
            known.setdefault(
                tuple(math.prod(one.shape) for one in place.tensors), math.prod(place.shape, start=Term(1))
            )
            for column, term in zip(
                zip(*(one.strides for one in place.tensors), strict=True), place.strides, strict=True
            ):
                known.setdefault(column, term)
        for place in self.places:
            self._name_number(place, known)

    def _new_size(self, name: str, column: Column, taken: dict[str, tuple[float, float]]) -> str:
        bounds = min(column), max(column)
        while taken.setdefault(name, bounds) != bounds or name in self.sizes:
            name += "_"
        self.sizes[name] = column
        return name

    def _name_number(self, place: ArgumentLeaf, known: dict[Column, Term]) -> None:
        column = tuple(leaf for leaf in place.leaves if isinstance(leaf, int | float))
        if len(set(map(repr, column))) > 1:
            term = _term(column, known) if isinstance(column[0], int) else None
            place.formula = str(term or f"{place.name}_value")
            if term is None:
                self.numbers[place.formula] = column


def sort_into_forms(names: Sequence[str], rows: Sequence[Row]) -> list[CallGroup]:
    """The most frequent first."""
    by_outline: dict[Hashable, list[CallGroup]] = {}
    for row in sorted(rows, key=_ambiguity):
        forms = by_outline.setdefault(tree_map(_outline, row.nodes), [])
        if not any(form.take(row) for form in forms):
            forms.append(CallGroup(names, row))
    found = [form for forms in by_outline.values() for form in forms]
    found.sort(key=lambda form: -sum(row.count for row in form.rows))
    taken: dict[str, tuple[float, float]] = {}
    for form in found:
        form.name_what_varies(taken)
    return found


def _term(column: Column, known: dict[Column, Term]) -> Term | None:
    """A constant, or what is known, or a small multiple of that, or one more."""
    if len(set(column)) == 1:
        return Term(int(column[0]))
    if column in known:
        return known[column]
    for other, term in known.items():
        factor = int(max(column) // max(1, *other))
        if factor <= _LARGEST_MULTIPLE and column == tuple(factor * size for size in other):
            return term * factor
        if column == tuple(size + 1 for size in other):
            return term + 1
    return None


def _ambiguity(row: Row) -> int:
    """Axes of size 1 say nothing of a layout, so a form starts with the call that has the fewest."""
    return sum(
        size <= 1
        for leaf in tree_leaves(row.nodes)
        if isinstance(leaf, RecordedTensor)
        for size in leaf.shape
    )


def _outline(leaf: Leaf) -> Hashable:
    if isinstance(leaf, RecordedTensor):
        return leaf.dtype, len(leaf.shape), leaf.offset
    return type(leaf).__name__ if type(leaf) in (int, float) else repr(leaf)


def _leaf_names(names: Sequence[str], row: Row) -> Iterator[str]:
    for name, node in zip(names, row.nodes, strict=True):
        count = len(tree_leaves(node))
        yield from (f"{name}_{number}" for number in range(count)) if isinstance(node, Items) else [name]
