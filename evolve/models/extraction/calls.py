"""What a pass is made of: spans of steps, and the calls that they stand for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import torch

from evolve.fitness.judge import flops, survey
from evolve.models.extraction import operators
from evolve.models.extraction.samples import Sample
from evolve.models.manifest import Layout, Place
from evolve.models.tracing.arguments import layout_of
from evolve.models.tracing.program import Program
from evolve.records import Bound

_REPLAY_TOLERANCE = 0.02  # of the results' size; far above rounding, and far below another function


@dataclass(frozen=True, eq=False)
class Call:
    """A program at one layout of its inputs. Repeated layers share one."""

    program: Program
    inputs: tuple[Sample, ...]
    results: tuple[Layout, ...]
    device: torch.device
    floor_us: float
    bound: Bound
    products: int  # such as matrix products and convolutions

    @classmethod
    def checked(
        cls,
        program: Program,
        inputs: Sequence[torch.Tensor],
        samples: Sequence[Sample],
        results: Sequence[torch.Tensor],
    ) -> Self | None:
        """None unless the program gives those results again, which a random one does not."""
        again: list[torch.Tensor] = []
        try:
            counts = flops.by_operator(lambda: again.extend(program.function()(*inputs)))
        except (RuntimeError, TypeError, ValueError, IndexError):
            return None
        if not all(map(_agree, again, results)):
            return None
        floor = floor_of([*inputs, *results], counts)
        layouts = tuple(map(layout_of, results))
        return cls(
            program, tuple(samples), layouts, inputs[0].device, *floor, sum(map(bool, counts.values()))
        )

    @cached_property
    def match(self) -> operators.Match | None:
        layouts = [one.layout for one in self.inputs]
        return operators.recognise(self.program, layouts, self.results, self.device)


@dataclass(eq=False)
class Span:
    """One call of a module, a helper or an operator."""

    place: Place
    title: str
    start: int  # its first step
    end: int = 0
    call: Call | None = None  # None if no kernel could take its place
    children: list["Span"] = field(default_factory=list)
    time_us: float = 0.0
    shapes: str = ""
    floor: tuple[float, Bound] = (0.0, "memory")

    @property
    def floor_us(self) -> float:
        """A lookup reads less than its table, and a warm cache beats the memory."""
        return min(self.floor[0], self.time_us)

    def walk(self) -> Iterator["Span"]:
        yield self
        for child in self.children:
            yield from child.walk()


def floor_of(tensors: Sequence[torch.Tensor], counts: dict[str, int]) -> tuple[float, Bound]:
    dtype = next((one.dtype for one in tensors if one.is_floating_point()), torch.float32)
    moved = sum(min(one.nbytes, one.untyped_storage().nbytes()) for one in tensors)
    return survey.floor(moved, counts, dtype, tensors[0].device, "strict")


def _agree(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if torch.equal(a, b):
        return True
    return a.is_floating_point() and operators.distance(a, b) <= _REPLAY_TOLERANCE
