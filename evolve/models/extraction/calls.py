"""What a pass is made of: spans of steps, and the calls that they stand for."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch

from evolve.core.records import Bound
from evolve.models.extraction import operators
from evolve.models.extraction.samples import Sample
from evolve.models.manifest import Layout, Place
from evolve.models.tracing.program import Program


@dataclass(frozen=True, eq=False)
class Call:
    """A program at one layout of its inputs. Repeated layers share one."""

    program: Program
    inputs: tuple[Sample, ...]
    results: tuple[Layout, ...]
    device: torch.device
    floor: tuple[float, Bound]  # in µs, and what sets it
    products: int  # their kinds, such as matrix products and convolutions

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
