"""Runs a new problem's reference, to find which sizes can take any value, and how it uses indices."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from evolve.fitness import modules, trees
from evolve.fitness.problem import FILE_NAME, LoadedProblem
from evolve.intake.traffic import Pick
from evolve.records import Range

_MOST_ELEMENTS = 1 << 24  # beyond that only shapes are worked out, for a CPU could take minutes
_SCATTERING = {"setitem", "index_copy", "index_put", "scatter", "put"}


@dataclass
class Findings:
    ranges: dict[str, Range] = field(default_factory=dict)
    scatters: bool = False  # it writes through indices, or could not be run to tell
    notes: list[str] = field(default_factory=list)


def try_out(source: str, picks: Sequence[Pick]) -> Findings:
    """`source` lists the picks as its shapes."""
    findings = Findings()
    for form in dict.fromkeys(one.form for one in picks):
        smallest = min((one for one in picks if one.form is form), key=_elements)
        trial = _Trial(source, picks.index(smallest), small=_elements(smallest) <= _MOST_ELEMENTS)
        fault = trial.fault({})
        findings.scatters = findings.scatters or trial.scatters or bool(fault)
        if fault and trial.is_real:
            findings.notes.append(f"The reference fails on the CPU, in problem.py: {fault}")
        if form.sizes and form.loose_integers:
            loose = form.loose_integers[0].removesuffix("_value")
            findings.notes.append(
                f"'{loose}' varies by no rule that ties it to the sizes, so those get no ranges."
            )
            continue
        for name, column in form.sizes.items():
            low, high, here = int(min(column)), int(max(column)), int(column[smallest.row])
            steps = dict.fromkeys([1, math.gcd(*map(int, column))])
            beside = {step: here + step if here + step <= high else here - step for step in steps}
            if step := next((one for one in steps if fault or not trial.fault({name: beside[one]})), None):
                findings.ranges[name] = Range(low, high, step)
            else:
                findings.notes.append(f"{name} gets no range, for the reference fails when it alone changes.")
    findings.notes = list(dict.fromkeys(findings.notes))
    return findings


class _Trial(TorchFunctionMode):
    def __init__(self, source: str, shape: int, *, small: bool) -> None:
        self.is_real = small
        self.scatters = False
        self._source = source
        self._shape = shape

    def fault(self, sizes: dict[str, int]) -> str | None:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            try:
                problem = LoadedProblem(
                    self._source, Path(folder), torch.device("cpu" if self.is_real else "meta")
                )
                shape = problem.shapes[self._shape].resized(sizes)
                model, inputs = problem.build(problem.model_class, shape), problem.inputs(shape, seed=0)
                with self:
                    model(*inputs)
            except (Exception, SystemExit) as error:  # noqa: BLE001 - a reference may raise anything
                return modules.explain(error, FILE_NAME).splitlines()[0]
        return None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "").strip("_") in _SCATTERING and not kwargs.get("accumulate"):
            tensors = trees.tensors([args[1:], kwargs], "").values()
            self.scatters = self.scatters or any(one.dtype in (torch.int32, torch.int64) for one in tensors)
        return function(*args, **kwargs)


def _elements(pick: Pick) -> int:
    return sum(math.prod(place.tensors[pick.row].shape) for place in pick.form.places if place.tensors)
