"""Runs a new problem's reference, to learn how it uses its inputs and which sizes it can take."""

import math
import random
import re
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from evolve.core.records import Range
from evolve.fitness.judge.inputs.usage import Usage, trace_usage
from evolve.intake.call_groups import CallGroup
from evolve.intake.input_generators import TensorUse
from evolve.intake.timed_shapes import CallShape
from evolve.problems import user_code
from evolve.problems.loading import FILE_NAME, LoadedProblem
from evolve.problems.samples import SampledCall, Samples
from evolve.problems.shapes import ShapeSpec
from evolve.tensors import trees

_SMALL_ELEMENTS = 1 << 22  # beyond that only shapes are worked out, if the reference allows it
_MAX_ELEMENTS = 1 << 26  # beyond that a CPU could take minutes
_SCATTERING = {"setitem", "index_copy", "index_put", "scatter", "put"}
_NEEDS_A_GPU = re.compile(
    r"cuda|nvidia|triton|active driver|not implemented for|NotImplementedError", re.IGNORECASE
)


class DryRun:
    """Runs a problem's reference on the CPU, or on the meta device where its inputs are large."""

    def __init__(self, source: str, samples: Samples | None = None) -> None:
        self._untried: list[str] = []  # why some calls could not be made here
        self._folder = tempfile.TemporaryDirectory()  # it lasts as long as this, since errors quote its file
        folder = Path(self._folder.name)
        self.problem = LoadedProblem(source, folder, torch.device("cpu"), samples=samples)
        self._meta = LoadedProblem(source, folder, torch.device("meta"), "cpu")

    @property
    def notes(self) -> list[str]:
        """A note for the user, if some call could not be made here."""
        return [f"The problem was not tried in full, because {why.rstrip('.')}." for why in self._untried[:1]]

    def is_small(self, shape: ShapeSpec) -> bool:
        """Return whether a shape's inputs are small enough to run quickly on a CPU."""
        return self._elements(shape) <= _SMALL_ELEMENTS

    def fault(
        self,
        shape: ShapeSpec,
        call: SampledCall | None = None,
        run: Callable[[torch.nn.Module, list[Any]], object] = lambda model, inputs: model(*inputs),
    ) -> str | None:
        """Return how the reference fails on drawn inputs, or on a recorded call's."""
        if not self.is_small(shape) and not _fault_of(self._meta, shape, None, run):
            return None
        if self._elements(shape) > _MAX_ELEMENTS:
            self._untried.append("its tensors are too large for a CPU")
        elif (fault := _fault_of(self.problem, shape, call, run)) and not _NEEDS_A_GPU.search(fault):
            return fault
        elif fault:
            self._untried.append(f"it needs a GPU: {fault}")
        return None

    def first_fault(self, shapes: Sequence[ShapeSpec]) -> str | None:
        """Return how the reference fails at the first of these shapes where it does."""
        faults = (f"at {shape.label}: {fault}" for shape in shapes if (fault := self.fault(shape)))
        return next(faults, None)

    def _elements(self, shape: ShapeSpec) -> int:
        return sum(tensor.numel() for tensor in trees.tensor_list(self._meta.inputs(shape, 0)))


def _fault_of(
    problem: LoadedProblem,
    shape: ShapeSpec,
    call: SampledCall | None,
    run: Callable[[torch.nn.Module, list[Any]], object],
) -> str | None:
    try:
        with torch.no_grad():
            run(
                problem.build(problem.model_class, shape),
                problem.inputs(shape, random.Random().getrandbits(62), call),
            )
    except (Exception, SystemExit) as error:  # noqa: BLE001 - a reference may raise anything
        return user_code.explain(error, FILE_NAME).splitlines()[0]
    return None


def find_uses(dry_run: DryRun, timed: Sequence[CallShape]) -> dict[CallGroup, list[TensorUse]]:
    """Return what the reference does with each tensor of each group. The problem's shapes are `timed`."""
    uses = {}
    for group in dict.fromkeys(call.group for call in timed):
        smallest = min((call for call in timed if call.group is group), key=lambda call: call.elements)
        shape, tracer = dry_run.problem.shapes[timed.index(smallest)], _UseTracer()
        recorded = dry_run.problem.samples.at(shape.arguments) if dry_run.problem.samples else []
        dry_run.fault(shape, next(iter(recorded), None), tracer.run)
        uses[group] = tracer.uses or [TensorUse() for arg in group.args if arg.tensors]
    return uses


@dataclass
class FoundRanges:
    """The ranges that the reference can take, and why other sizes have none."""

    ranges: dict[str, Range] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(
        self,
        name: str,
        sizes: Collection[int],
        source_with: Callable[[Mapping[str, Range]], str],
        allows: Callable[[Range], bool] = lambda _: True,
    ) -> None:
        """Give a size the range of its values, with their common divisor as a step if it needs one."""
        steps = dict.fromkeys([1, math.gcd(*sizes)])
        allowed = filter(allows, (Range(min(sizes), max(sizes), step) for step in steps))
        options = (self.ranges | {name: bounds} for bounds in allowed)
        if ranges := next(filter(partial(_can_take, source_with, name), options), None):
            self.ranges = ranges
        else:
            self.notes.append(f"{name} gets no range: the reference fails when it alone changes.")


def find_ranges(source_with: Callable[[Mapping[str, Range]], str], timed: Sequence[CallShape]) -> FoundRanges:
    """Give each size that varied a range, if the reference runs at its ends and at sizes between."""
    found = FoundRanges()
    for group in dict.fromkeys(call.group for call in timed):
        if group.sizes and group.loose_integers:
            loose = group.loose_integers[0].removesuffix("_value")
            found.notes.append(
                f"'{loose}' varies by no rule that ties it to the sizes, so those get no ranges."
            )
            continue
        for name, column in group.sizes.items():
            found.add(name, list(map(int, column)), source_with)
    return found


def _can_take(
    source_with: Callable[[Mapping[str, Range]], str], name: str, ranges: Mapping[str, Range]
) -> bool:
    """Return whether the reference runs over these ranges, of which the named one is new."""
    dry_run = DryRun(source_with(ranges))
    sizes = dry_run.problem.ranges.sizes[name]
    base = next(shape for shape in dry_run.problem.shapes if name in shape.listed)
    others = [*dry_run.problem.ranges.ends(), *dry_run.problem.ranges.sample(random.Random(0))]
    neighbours = [base.resized({name: size}) for size in sizes[1:3]]
    return not dry_run.first_fault([*neighbours, *(shape for shape in others if name in shape.arguments)])


class _UseTracer(TorchFunctionMode):
    """Runs a reference, and notes what it does with each tensor."""

    def __init__(self) -> None:
        self.uses: list[TensorUse] = []
        self._scatters = False

    def run(self, model: torch.nn.Module, inputs: list[Any]) -> None:
        """Call a model, and fill `uses`."""
        tensors = trees.tensors(inputs, "input")
        with self:
            usage: Usage = trace_usage(lambda: model(*inputs), tensors, [])
        self.uses = [
            TensorUse(usage.only_computes_with(path), tuple(usage.markers.get(path, ())), self._scatters)
            for path in tensors
        ]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "").strip("_") in _SCATTERING and not kwargs.get("accumulate"):
            tensors = trees.tensor_list([args[1:], kwargs])
            self._scatters = self._scatters or any(
                tensor.dtype in (torch.int32, torch.int64) for tensor in tensors
            )
        return function(*args, **kwargs)
