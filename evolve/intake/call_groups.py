"""Sorts calls into groups. Within a group, calls differ only in sizes and in numbers."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch.utils._pytree import tree_leaves, tree_map

from evolve.intake.binding import BoundCall
from evolve.intake.size_formulas import StrideRules, Term
from evolve.problems.recording.calls import Items, Leaf, RecordedTensor
from evolve.problems.recording.values import Values

Column = tuple[float, ...]  # one quantity, over a group's calls
_LARGEST_MULTIPLE = 8


@dataclass
class ArgumentLeaf:
    """One leaf of the arguments, over a group's calls."""

    name: str
    leaves: list[Leaf]
    layouts: list[StrideRules] = field(default_factory=list)  # those that fit them all, if they are tensors
    shape: list[Term] = field(default_factory=list)
    formula: str | None = None  # of a number that varies

    @cached_property
    def tensors(self) -> list[RecordedTensor]:
        """Its tensor in each call. This is cached, so read it only once the group has all of its calls."""
        return [leaf for leaf in self.leaves if isinstance(leaf, RecordedTensor)]

    @property
    def strides(self) -> list[Term]:
        return self.layouts[0].strides(self.shape, Term(1))


class CallGroup:
    """Calls with the same structure, dtypes and stride rules, and the sizes and scalars that vary in them."""

    def __init__(self, names: Sequence[str], first: BoundCall) -> None:
        self.calls = [first]
        self.args = [
            ArgumentLeaf(name, [leaf], StrideRules.options(leaf) if isinstance(leaf, RecordedTensor) else [])
            for name, leaf in zip(_leaf_names(names, first), tree_leaves(first.nodes), strict=True)
        ]
        self.sizes: dict[str, Column] = {}  # the dimensions that vary, but for those that follow from others
        self.numbers: dict[str, Column] = {}  # the scalars that do

    def try_add(self, call: BoundCall) -> bool:
        """Add a call of the same structure, and return True, unless its strides follow other rules."""
        pairs = list(zip(self.args, tree_leaves(call.nodes), strict=True))
        layouts = [
            [rules for rules in arg.layouts if rules.fits(leaf)] if isinstance(leaf, RecordedTensor) else []
            for arg, leaf in pairs
        ]
        if any(arg.layouts and not left for arg, left in zip(self.args, layouts, strict=True)):
            return False
        self.calls.append(call)
        for (arg, leaf), left in zip(pairs, layouts, strict=True):
            arg.leaves.append(leaf)
            arg.layouts = left
        return True

    def values_at(self, arg: ArgumentLeaf) -> list[Values | None]:
        """Return the summary of a leaf's values in each call."""
        number = next(number for number, other in enumerate(self.args) if other is arg)
        return [call.values[number] for call in self.calls]

    @property
    def loose_integers(self) -> list[str]:
        """The integer arguments that follow no rule. Sizes cannot be chosen freely beside them."""
        return [name for name, column in self.numbers.items() if isinstance(column[0], int)]

    def name_what_varies(self, taken: dict[str, tuple[float, float]]) -> None:
        """Name each size and scalar that varies, and write the others as formulas in those.

        `taken` holds the names of other groups' sizes, each with its bounds, and gains this group's.
        """
        tensors = [arg for arg in self.args if arg.tensors]
        columns = {
            (arg.name, axis): column
            for arg in tensors
            for axis, column in enumerate(zip(*(tensor.shape for tensor in arg.tensors), strict=True))
        }
        known: dict[Column, Term] = {}
        for (name, axis), column in sorted(columns.items(), key=lambda item: sum(item[1])):
            if _term(column, known) is None:
                known[column] = Term(1, (self._new_size(f"{name}_dim{axis}", column, taken),))
        for arg in tensors:
            terms = (_term(columns[arg.name, axis], known) for axis in range(len(arg.tensors[0].shape)))
            arg.shape = list(filter(None, terms))
        for arg in tensors:
            known.setdefault(
                tuple(math.prod(tensor.shape) for tensor in arg.tensors), math.prod(arg.shape, start=Term(1))
            )
            for column, term in zip(
                zip(*(tensor.strides for tensor in arg.tensors), strict=True), arg.strides, strict=True
            ):
                known.setdefault(column, term)
        for arg in self.args:
            self._name_number(arg, known)

    def _new_size(self, name: str, column: Column, taken: dict[str, tuple[float, float]]) -> str:
        bounds = min(column), max(column)
        while taken.setdefault(name, bounds) != bounds or name in self.sizes:
            name += "_"
        self.sizes[name] = column
        return name

    def _name_number(self, arg: ArgumentLeaf, known: dict[Column, Term]) -> None:
        column = tuple(leaf for leaf in arg.leaves if isinstance(leaf, int | float))
        if len(set(map(repr, column))) > 1:
            term = _term(column, known) if isinstance(column[0], int) else None
            arg.formula = str(term or f"{arg.name}_value")
            if term is None:
                self.numbers[arg.formula] = column


def group_calls(names: Sequence[str], calls: Sequence[BoundCall]) -> list[CallGroup]:
    """Return the groups of some calls, the most frequent first."""
    by_outline: dict[Hashable, list[CallGroup]] = {}
    for call in sorted(calls, key=_ambiguity):
        groups = by_outline.setdefault(tree_map(_outline, call.nodes), [])
        if not any(group.try_add(call) for group in groups):
            groups.append(CallGroup(names, call))
    found = [group for groups in by_outline.values() for group in groups]
    found.sort(key=lambda group: -sum(call.count for call in group.calls))
    taken: dict[str, tuple[float, float]] = {}
    for group in found:
        group.name_what_varies(taken)
    return found


def _term(column: Column, known: dict[Column, Term]) -> Term | None:
    """Return a column's formula: a constant, a known column, a small multiple of one, or one plus 1."""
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


def _ambiguity(call: BoundCall) -> int:
    """Count a call's axes of size 1. They tell nothing of a layout, so a group starts with the fewest."""
    tensors = (leaf for leaf in tree_leaves(call.nodes) if isinstance(leaf, RecordedTensor))
    return sum(size <= 1 for tensor in tensors for size in tensor.shape)


def _outline(leaf: Leaf) -> Hashable:
    """Return what the calls of one group must have in common at a leaf."""
    if isinstance(leaf, RecordedTensor):
        return leaf.dtype, len(leaf.shape), leaf.offset
    return type(leaf).__name__ if type(leaf) in (int, float) else repr(leaf)


def _leaf_names(names: Sequence[str], call: BoundCall) -> Iterator[str]:
    for name, node in zip(names, call.nodes, strict=True):
        count = len(tree_leaves(node))
        yield from (f"{name}_{number}" for number in range(count)) if isinstance(node, Items) else [name]
