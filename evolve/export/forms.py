"""Works out which calls were judged, as code. It runs the problem's file, so in a process of its own."""

import json
import math
import os
import random
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from evolve.export.formulas import Samples, formula, variables
from evolve.problems import user_code
from evolve.problems.loading import FILE_NAME, FUNCTIONAL_DROPOUTS, LoadedProblem
from evolve.problems.shapes import ShapeSpec
from evolve.runtime.layouts import CallPattern, bind, describe
from evolve.tensors import trees, weights
from evolve.tensors.spec import TensorSpec

_SAMPLES = 24
_DRAWS = 4  # to find the arguments that are drawn at random
Call = dict[str, Any]


def survey(problem: LoadedProblem) -> dict[str, Any]:
    forms, notes, results = [], [], set()
    for shape in problem.shapes:
        model = problem.build(problem.model_class, shape)
        building = _building(problem, shape)
        draws = [_call(problem, model, shape, seed) for seed in range(_DRAWS)]
        listed = _merged(draws)
        if any(_merged([one, *draws]) != listed for one in draws):
            notes.append(
                f"The inputs at {shape.label} vary in size or kind, and all but one draw falls back."
            )
        family = _family(problem, model, shape, listed, building) if problem.ranges.of(shape) else None
        if problem.ranges.of(shape) and not family:
            notes.append(f"No rule was found for the sizes around {shape.label}, so those fall back.")
        forms += [family] if family else []
        if not (family and _evaluated(family).admits(_call(problem, model, shape, 0))):
            forms.append(_written({}, {path: _literal(one) for path, one in listed.items()}, building))
        results.add(_result(model, problem.inputs(shape, 0)))
    return {
        "forms": list(dict.fromkeys(forms)),
        "result": results.pop() if len(results) == 1 else None,
        "notes": notes,
    }


def _building(problem: LoadedProblem, shape: ShapeSpec) -> str:
    dtype = shape.arguments.get("dtype")
    return f"arity={len(problem.init_inputs(shape))}" + (f", dtype={dtype}" if dtype else "")


def _call(problem: LoadedProblem, model: torch.nn.Module, shape: ShapeSpec, seed: int) -> Call:
    construction = bind(problem.model_class.__init__, *problem.init_inputs(shape))
    return dict(describe(model, construction, problem.inputs(shape, seed)))


def _merged(draws: Sequence[Call]) -> Call:
    """A number that differs from draw to draw may be any."""
    return {
        path: type(one)
        if type(one) in (bool, int, float) and any(one != each.get(path) for each in draws)
        else one
        for path, one in draws[0].items()
    }


def _family(
    problem: LoadedProblem, model: torch.nn.Module, shape: ShapeSpec, listed: Call, building: str
) -> str | None:
    """A form with a formula for every size and stride, if one holds for all of many samples."""
    shapes = problem.ranges.around(shape, random.Random(0), _SAMPLES)
    calls = []
    for one in shapes:
        try:
            calls.append((one, _call(problem, model, one, 0)))
        except Exception:  # noqa: BLE001 - the judge skips such sizes too
            continue
    if not calls or any(call.keys() != listed.keys() for _, call in calls):
        return None
    ranges = problem.ranges.of(shape)
    given = {name: [one.arguments[name] for one, _ in calls] for name in ranges}
    columns = {
        path: [call[path] for _, call in calls] for path in listed if not isinstance(listed[path], type)
    }
    terms, sizes = variables(given, ranges, [one for column in columns.values() for one in _numbers(column)])
    code = {
        path: _code(columns[path], terms) if path in columns else _literal(one)
        for path, one in listed.items()
    }
    if None in code.values():
        return None
    text = _written(sizes, {path: str(one) for path, one in code.items()}, building)
    return text if all(_evaluated(text).admits(call) for _, call in calls) else None


def _numbers(column: list[Any]) -> list[Samples]:
    """The sizes in it that a call shows."""
    if isinstance(column[0], TensorSpec):
        return [list(sizes) for sizes in zip(*(one.shape for one in column), strict=False)]
    return [column] if type(column[0]) is int else []


def _code(column: list[Any], terms: dict[str, Samples]) -> str | None:
    first = column[0]
    if type(first) is int:
        return formula(column, terms)
    if not isinstance(first, TensorSpec):
        return _literal(first)
    if any(not isinstance(one, TensorSpec) or len(one.shape) != len(first.shape) for one in column):
        return None
    shape = [formula(sizes, terms) for sizes in _numbers(column)]
    more = {
        f"({code})": sizes
        for code, sizes in zip(shape, _numbers(column), strict=True)
        if code and " " in code
    }
    strides = [
        formula(
            [None if one.shape[axis] == 1 or 0 in one.shape else one.strides[axis] for one in column],
            terms | more,
        )
        for axis in range(len(shape))
    ]
    misalignment = max(one.misalignment for one in column)
    return None if None in shape + strides else _layout(first.dtype, shape, strides, misalignment)


def _literal(value: Any) -> str:
    if isinstance(value, TensorSpec):
        return _layout(*value)
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    return value.__name__ if isinstance(value, type) else repr(value)


def _layout(dtype: torch.dtype, shape: Sequence[object], strides: Sequence[object], misalignment: int) -> str:
    sizes = ("(" + ", ".join(map(str, one)) + "," * (len(one) == 1) + ")" for one in (shape, strides))
    return f"TensorSpec({', '.join([str(dtype), *sizes, *([str(misalignment)] if misalignment else [])])})"


def _written(ranges: dict[str, range], code: dict[str, str], building: str) -> str:
    entries = "".join(f"        {path!r}: {one},\n" for path, one in code.items())
    call = f"lambda{' ' * bool(ranges)}{', '.join(ranges)}: {{\n{entries}    }}"
    return f"CallPattern(\n    {list(ranges.values())},\n    {call},\n    {building},\n)"


def _evaluated(text: str) -> CallPattern:
    form: CallPattern = eval(text, {"CallPattern": CallPattern, "TensorSpec": TensorSpec, "torch": torch})
    return form


def _result(model: torch.nn.Module, inputs: list[Any]) -> str | None:
    """As `CustomOp` takes it. None if that depends on values, or on tensors that no graph would follow."""
    if len(weights.named(model)) > len([*model.parameters(), *model.buffers()]):
        return None
    # Dropout is off here, and so returns its input. In a user's call it makes a new tensor.
    copying: dict[str, Any] = {name: lambda input, *_, **__: input.clone() for name in FUNCTIONAL_DROPOUTS}
    try:
        with torch.no_grad(), torch.device("meta"), mock.patch.multiple(torch.nn.functional, **copying):
            result = model(*inputs)
    except Exception:  # noqa: BLE001 - a problem file may raise anything
        return None
    if len(trees.tensors(result, "")) < len(trees.leaves(result, "")):
        return None
    given = {id(one): path for path, one in trees.tensors(inputs, "input").items()}
    numbers = iter(range(len(trees.leaves(result, ""))))
    return repr(trees.map_tensors(lambda one: given.get(id(one)) or next(numbers), result))


def main() -> None:
    """Reads the problem from standard input. What that prints goes to standard error."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with tempfile.TemporaryDirectory() as folder, answers:
        try:
            problem = LoadedProblem(sys.stdin.read(), Path(folder), torch.device("meta"), kind=sys.argv[1])
            json.dump(survey(problem), answers)
        except Exception as error:  # noqa: BLE001 - a problem file may raise anything
            json.dump({"error": user_code.explain(error, FILE_NAME)}, answers)


if __name__ == "__main__":
    main()
