"""Runs a new problem's reference, to learn how it uses its inputs and which sizes it can take."""

import math
import random
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from evolve.core.records import Range
from evolve.fitness.judge.inputs.usage import Usage, trace_usage
from evolve.intake.drawing import Use
from evolve.intake.forms import CallGroup
from evolve.intake.traffic import Pick
from evolve.problems import user_code
from evolve.problems.loading import FILE_NAME, LoadedProblem
from evolve.problems.samples import SampledCall, Samples
from evolve.problems.shapes import ShapeSpec
from evolve.tensors import trees

_FEW_ELEMENTS = 1 << 22  # beyond that only shapes are worked out, if the reference allows it
_MOST_ELEMENTS = 1 << 26  # beyond that a CPU could take minutes
_SCATTERING = {"setitem", "index_copy", "index_put", "scatter", "put"}
_NEEDS_A_GPU = re.compile(r"cuda|nvidia|not implemented for|NotImplementedError", re.IGNORECASE)


class DraftProblem:
    """A problem's source, loaded. Its calls run on the CPU, or on the meta device where they are large."""

    def __init__(self, source: str, samples: Samples | None = None) -> None:
        self.untried: list[str] = []  # why some calls could not be made here
        self._folder = tempfile.TemporaryDirectory()  # it lasts as long as this, for errors quote its file
        folder = Path(self._folder.name)
        self.problem = LoadedProblem(source, folder, torch.device("cpu"), samples=samples)
        self._meta = LoadedProblem(source, folder, torch.device("meta"), "cpu")

    def is_small(self, shape: ShapeSpec) -> bool:
        return self._elements(shape) <= _FEW_ELEMENTS

    def fault(
        self,
        shape: ShapeSpec,
        call: SampledCall | None = None,
        run: Callable[[torch.nn.Module, list[Any]], object] = lambda model, inputs: model(*inputs),
    ) -> str | None:
        """Return how the reference fails on drawn inputs, or on a recorded call's."""
        if not self.is_small(shape) and not _fault_of(self._meta, shape, None, run):
            return None
        if self._elements(shape) > _MOST_ELEMENTS:
            self.untried.append("its tensors are too large for a CPU")
        elif (fault := _fault_of(self.problem, shape, call, run)) and not _NEEDS_A_GPU.search(fault):
            return fault
        elif fault:
            self.untried.append(f"it needs a GPU: {fault}")
        return None

    def first_fault(self, shapes: Sequence[ShapeSpec]) -> str | None:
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


def find_uses(trial: DraftProblem, picks: Sequence[Pick]) -> dict[CallGroup, list[Use]]:
    """Return what the reference does with each tensor of each form. The problem lists the picks as shapes."""
    uses = {}
    for form in dict.fromkeys(pick.form for pick in picks):
        smallest = min((pick for pick in picks if pick.form is form), key=lambda pick: pick.elements)
        shape, watch = trial.problem.shapes[picks.index(smallest)], _Watch()
        recorded = trial.problem.samples.at(shape.arguments) if trial.problem.samples else []
        trial.fault(shape, next(iter(recorded), None), watch.run)
        uses[form] = watch.uses or [Use() for place in form.places if place.tensors]
    return uses


@dataclass
class FoundRanges:
    ranges: dict[str, Range] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def find_ranges(source_with: Callable[[Mapping[str, Range]], str], picks: Sequence[Pick]) -> FoundRanges:
    """Give each size that varied a range, if the reference runs at its ends and at sizes between."""
    found = FoundRanges()
    for form in dict.fromkeys(pick.form for pick in picks):
        if form.sizes and form.loose_integers:
            loose = form.loose_integers[0].removesuffix("_value")
            found.notes.append(
                f"'{loose}' varies by no rule that ties it to the sizes, so those get no ranges."
            )
            continue
        for name, column in form.sizes.items():
            steps = dict.fromkeys([1, math.gcd(*map(int, column))])
            options = (
                found.ranges | {name: Range(int(min(column)), int(max(column)), step)} for step in steps
            )
            if ranges := next(filter(partial(_can_take, source_with, name), options), None):
                found.ranges = ranges
            else:
                found.notes.append(f"{name} gets no range, for the reference fails when it alone changes.")
    return found


def _can_take(
    source_with: Callable[[Mapping[str, Range]], str], name: str, ranges: Mapping[str, Range]
) -> bool:
    """Whether the reference runs over these ranges, of which the named one is new."""
    trial = DraftProblem(source_with(ranges))
    sizes, base = (
        trial.problem.ranges.sizes[name],
        next(one for one in trial.problem.shapes if name in one.listed),
    )
    others = [*trial.problem.ranges.ends(), *trial.problem.ranges.sample(random.Random(0))]
    neighbours = [base.resized({name: size}) for size in sizes[1:3]]
    return not trial.first_fault([*neighbours, *(shape for shape in others if name in shape.arguments)])


class _Watch(TorchFunctionMode):
    """Runs a reference, and notes what it does with each tensor."""

    def __init__(self) -> None:
        self.uses: list[Use] = []
        self._scatters = False

    def run(self, model: torch.nn.Module, inputs: list[Any]) -> None:
        tensors = trees.tensors(inputs, "input")
        with self:
            usage: Usage = trace_usage(lambda: model(*inputs), tensors, [])
        self.uses = [
            Use(usage.only_computes_with(path), tuple(usage.markers.get(path, ())), self._scatters)
            for path in tensors
        ]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "").strip("_") in _SCATTERING and not kwargs.get("accumulate"):
            tensors = trees.tensor_list([args[1:], kwargs])
            self._scatters = self._scatters or any(one.dtype in (torch.int32, torch.int64) for one in tensors)
        return function(*args, **kwargs)
