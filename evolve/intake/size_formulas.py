"""Expresses sizes and strides as formulas in the sizes that vary."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Literal, NamedTuple, Self, TypeVar

from evolve.problems.recording.calls import RecordedTensor


@dataclass(frozen=True)
class Term:
    """A number times some named sizes."""

    number: int
    factors: tuple[str, ...] = ()

    def __mul__(self, other: "Term | int") -> "Term":
        other = Term(other) if isinstance(other, int) else other
        return Term(self.number * other.number, self.factors + other.factors)

    def __add__(self, number: int) -> "Term":
        if not self.factors:
            return Term(self.number + number)
        return Term(1, (f"({self} {'+' if number > 0 else '-'} {abs(number)})",))

    def __str__(self) -> str:
        parts = [str(self.number)] * (self.number != 1 or not self.factors) + list(self.factors)
        return " * ".join(parts) if len(parts) > 1 else parts[0]


Size = TypeVar("Size", int, Term)


class StrideRule(NamedTuple):
    """How an axis's stride follows from the extent of the axes inside it."""

    axis: int
    kind: Literal["times", "fixed", "plus"]
    number: int


class StrideRules(tuple[StrideRule, ...]):
    """A rule for each axis, innermost first."""

    __slots__ = ()

    @classmethod
    def options(cls, tensor: RecordedTensor) -> list[Self]:
        """Return all rules that give a tensor its strides, the likeliest first. Other calls narrow them."""
        axes = sorted(
            range(len(tensor.shape)), key=lambda at: (tensor.strides[at], tensor.shape[at] > 1, -at)
        )
        extent, choices = 1, []
        for axis in axes:
            choices.append(list(_rules(axis, tensor.strides[axis], extent)))
            extent = tensor.strides[axis] * max(1, tensor.shape[axis]) or extent
        return list(map(cls, product(*choices)))

    @property
    def is_contiguous(self) -> bool:
        return list(self) == [StrideRule(axis, "times", 1) for axis in reversed(range(len(self)))]

    def fits(self, tensor: RecordedTensor) -> bool:
        """Return whether the rules give a tensor its strides. Those of axes of size 1 do not count."""
        strides = self.strides([max(1, size) for size in tensor.shape], 1)
        return all(
            a == b or size <= 1 for a, b, size in zip(strides, tensor.strides, tensor.shape, strict=True)
        )

    def strides(self, shape: Sequence[Size], unit: Size) -> list[Size]:
        """Return the strides for a shape of integers or of terms. `unit` is 1 in the same type."""
        strides, extent = [unit] * len(shape), unit
        for axis, kind, number in self:
            strides[axis] = (
                extent + number if kind == "plus" else (extent if kind == "times" else unit) * number
            )
            extent = strides[axis] * shape[axis] if number else extent
        return strides


def _rules(axis: int, stride: int, extent: int) -> Iterator[StrideRule]:
    if stride and stride % extent == 0:
        yield StrideRule(axis, "times", stride // extent)
    if stride != extent and not (stride and extent == 1):
        yield StrideRule(axis, "fixed", stride)
    if stride > extent > 1:
        yield StrideRule(axis, "plus", stride - extent)
