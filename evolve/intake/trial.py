"""Runs a new problem's reference, to find which of the sizes that vary can take any value."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from evolve.fitness import modules
from evolve.fitness.problem import FILE_NAME, LoadedProblem
from evolve.intake.traffic import Pick
from evolve.records import Range

_MOST_ELEMENTS = 1 << 24  # beyond that only shapes are worked out, for a CPU could take minutes


def find_ranges(source: str, picks: Sequence[Pick]) -> tuple[dict[str, Range], list[str]]:
    """The ranges, and what the user should know. `source` lists the picks as its shapes."""
    ranges: dict[str, Range] = {}
    notes = []
    for form in dict.fromkeys(one.form for one in picks):
        smallest = min((one for one in picks if one.form is form), key=_elements)
        trial = _Trial(source, picks.index(smallest), small=_elements(smallest) <= _MOST_ELEMENTS)
        if (fault := trial.fault({})) and trial.is_real:
            notes.append(f"The reference fails on the CPU, in problem.py: {fault}")
        if form.sizes and form.loose_integers:
            loose = form.loose_integers[0].removesuffix("_value")
            notes.append(f"'{loose}' varies by no rule that ties it to the sizes, so those get no ranges.")
            continue
        for name, column in form.sizes.items():
            low, high, here = int(min(column)), int(max(column)), int(column[smallest.row])
            steps = dict.fromkeys([1, math.gcd(*map(int, column))])
            beside = {step: here + step if here + step <= high else here - step for step in steps}
            if step := next((one for one in steps if fault or not trial.fault({name: beside[one]})), None):
                ranges[name] = Range(low, high, step)
            else:
                notes.append(f"{name} gets no range, for the reference fails when it alone changes.")
    return ranges, list(dict.fromkeys(notes))


class _Trial:
    def __init__(self, source: str, shape: int, *, small: bool) -> None:
        self.is_real = small
        self._source = source
        self._shape = shape

    def fault(self, sizes: dict[str, int]) -> str | None:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            try:
                problem = LoadedProblem(
                    self._source, Path(folder), torch.device("cpu" if self.is_real else "meta")
                )
                shape = problem.shapes[self._shape].resized(sizes)
                problem.build(problem.model_class, shape)(*problem.inputs(shape, seed=0))
            except (Exception, SystemExit) as error:  # noqa: BLE001 - a reference may raise anything
                return modules.explain(error, FILE_NAME).splitlines()[0]
        return None


def _elements(pick: Pick) -> int:
    return sum(math.prod(place.tensors[pick.row].shape) for place in pick.form.places if place.tensors)
