"""Writes the code that describes the judged calls. It runs the problem's file, so it has its own process."""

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
from evolve.runtime.guards import CallPattern, bind, describe
from evolve.tensors import trees, weights
from evolve.tensors.spec import TensorSpec

_SAMPLES = 24
_DRAWS = 4  # to find the arguments that are drawn at random
Call = dict[str, Any]


def survey(problem: LoadedProblem) -> dict[str, Any]:
    """Return the code of a problem's call patterns and of its result's structure, and notes for the user."""
    patterns, notes, results = [], [], set()
    for shape in problem.shapes:
        model = problem.build(problem.model_class, shape)
        constructor = _constructor_code(problem, shape)
        draws = [_describe_call(problem, model, shape, seed) for seed in range(_DRAWS)]
        listed = _merged(draws)
        if any(_merged([draw, *draws]) != listed for draw in draws):
            notes.append(
                f"The inputs at {shape.label} vary in size or kind, and all but one draw falls back."
            )
        ranged = (
            _ranged_pattern(problem, model, shape, listed, constructor) if problem.ranges.of(shape) else None
        )
        if problem.ranges.of(shape) and not ranged:
            notes.append(f"No rule was found for the sizes around {shape.label}, so those fall back.")
        patterns += [ranged] if ranged else []
        if not (ranged and _load_pattern(ranged).admits(_describe_call(problem, model, shape, 0))):
            patterns.append(
                _pattern_code({}, {path: _literal(value) for path, value in listed.items()}, constructor)
            )
        results.add(_result_code(model, problem.inputs(shape, 0)))
    return {
        "patterns": list(dict.fromkeys(patterns)),
        "result": results.pop() if len(results) == 1 else None,
        "notes": notes,
    }


def _constructor_code(problem: LoadedProblem, shape: ShapeSpec) -> str:
    """Return the code for a pattern's `arity` and `dtype`."""
    dtype = shape.arguments.get("dtype")
    return f"arity={len(problem.init_inputs(shape))}" + (f", dtype={dtype}" if dtype else "")


def _describe_call(problem: LoadedProblem, model: torch.nn.Module, shape: ShapeSpec, seed: int) -> Call:
    construction = bind(problem.model_class.__init__, *problem.init_inputs(shape))
    return dict(describe(model, construction, problem.inputs(shape, seed)))


def _merged(draws: Sequence[Call]) -> Call:
    """Merge draws of one call. A number that differs between them becomes its type, which admits any."""
    return {
        path: type(value)
        if type(value) in (bool, int, float) and any(value != draw.get(path) for draw in draws)
        else value
        for path, value in draws[0].items()
    }


def _ranged_pattern(
    problem: LoadedProblem, model: torch.nn.Module, shape: ShapeSpec, listed: Call, constructor: str
) -> str | None:
    """Return a pattern with a formula for every size and stride, if one holds at many sampled sizes."""
    shapes = problem.ranges.around(shape, random.Random(0), _SAMPLES)
    calls = []
    for resized in shapes:
        try:
            calls.append((resized, _describe_call(problem, model, resized, 0)))
        except Exception:  # noqa: BLE001 - the judge skips such sizes too
            continue
    if not calls or any(call.keys() != listed.keys() for _, call in calls):
        return None
    ranges = problem.ranges.of(shape)
    given = {name: [resized.arguments[name] for resized, _ in calls] for name in ranges}
    columns = {
        path: [call[path] for _, call in calls] for path in listed if not isinstance(listed[path], type)
    }
    terms, sizes = variables(
        given, ranges, [samples for column in columns.values() for samples in _numbers(column)]
    )
    code = {
        path: _code(columns[path], terms) if path in columns else _literal(value)
        for path, value in listed.items()
    }
    if None in code.values():
        return None
    text = _pattern_code(sizes, {path: str(value) for path, value in code.items()}, constructor)
    return text if all(_load_pattern(text).admits(call) for _, call in calls) else None


def _numbers(column: list[Any]) -> list[Samples]:
    """Return the samples of each size that a leaf shows: a tensor's dimensions, or an integer."""
    if isinstance(column[0], TensorSpec):
        return [list(sizes) for sizes in zip(*(spec.shape for spec in column), strict=False)]
    return [column] if type(column[0]) is int else []


def _code(column: list[Any], terms: dict[str, Samples]) -> str | None:
    """Return a leaf's code as a formula in `terms`, or None if none is found."""
    first = column[0]
    if type(first) is int:
        return formula(column, terms)
    if not isinstance(first, TensorSpec):
        return _literal(first)
    if any(not isinstance(spec, TensorSpec) or len(spec.shape) != len(first.shape) for spec in column):
        return None
    shape = [formula(sizes, terms) for sizes in _numbers(column)]
    more = {
        f"({code})": sizes
        for code, sizes in zip(shape, _numbers(column), strict=True)
        if code and " " in code
    }
    strides = [
        formula(
            [None if spec.shape[axis] == 1 or 0 in spec.shape else spec.strides[axis] for spec in column],
            terms | more,
        )
        for axis in range(len(shape))
    ]
    misalignment = max(spec.misalignment for spec in column)
    return None if None in shape + strides else _spec_code(first.dtype, shape, strides, misalignment)


def _literal(value: Any) -> str:
    if isinstance(value, TensorSpec):
        return _spec_code(*value)
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    return value.__name__ if isinstance(value, type) else repr(value)


def _spec_code(
    dtype: torch.dtype, shape: Sequence[object], strides: Sequence[object], misalignment: int
) -> str:
    sizes = ("(" + ", ".join(map(str, items)) + "," * (len(items) == 1) + ")" for items in (shape, strides))
    return f"TensorSpec({', '.join([str(dtype), *sizes, *([str(misalignment)] if misalignment else [])])})"


def _pattern_code(ranges: dict[str, range], code: dict[str, str], constructor: str) -> str:
    entries = "".join(f"        {path!r}: {value},\n" for path, value in code.items())
    call = f"lambda{' ' * bool(ranges)}{', '.join(ranges)}: {{\n{entries}    }}"
    return f"CallPattern(\n    {list(ranges.values())},\n    {call},\n    {constructor},\n)"


def _load_pattern(text: str) -> CallPattern:
    pattern: CallPattern = eval(text, {"CallPattern": CallPattern, "TensorSpec": TensorSpec, "torch": torch})
    return pattern


def _result_code(model: torch.nn.Module, inputs: list[Any]) -> str | None:
    """Return the code for the `result` that `CustomOp` takes.

    It is None if the result depends on values, or on tensors that a compiled graph would not follow.
    """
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
    given = {id(tensor): path for path, tensor in trees.tensors(inputs, "input").items()}
    numbers = iter(range(len(trees.leaves(result, ""))))
    return repr(trees.map_tensors(lambda tensor: given.get(id(tensor)) or next(numbers), result))


def main() -> None:
    """Survey the problem on standard input, and print JSON. The problem's prints go to standard error."""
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
