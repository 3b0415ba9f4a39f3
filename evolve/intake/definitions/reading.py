"""Reads a definition and its workloads, and checks that they fit each other."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from evolve.core import source
from evolve.core.errors import UsageError, read_text, suggest
from evolve.core.limits import FILE_BYTES
from evolve.intake.definitions.axes import Axes
from evolve.intake.definitions.schema import (
    CustomInput,
    Definition,
    ScalarInput,
    StoredInput,
    Trace,
    WorkloadRecord,
)

Record = TypeVar("Record")


def read_definition(path: Path) -> Definition:
    """Read a definition's JSON file."""
    text = read_text(path, "definition")
    try:
        definition = _convert(_parse(text, "one JSON object"), Definition)
        if definition.op_type == "sampling":
            raise UsageError("a sampler draws random numbers, so no answer of a kernel would be right")
        _check_operands(definition)
        _check_reference(definition)
        Axes(definition)
    except UsageError as error:
        raise UsageError(f"the definition {path} cannot be used: {error}") from None
    return definition


def read_workloads(path: Path, definition: Definition) -> list[WorkloadRecord]:
    """Read a definition's workloads from a JSONL file. One that several traces repeat counts once."""
    workloads: dict[bytes, WorkloadRecord] = {}
    axes, others = Axes(definition), set()
    for number, line in enumerate(read_text(path, "file of workloads", FILE_BYTES).split("\n"), 1):
        if not line.strip():
            continue
        try:
            trace = _as_trace(_parse(line, "one whole workload in JSON"), definition)
            if trace.definition == definition.name:
                _check_axes(trace.workload, definition, axes)
                _check_inputs(trace.workload, definition)
                workloads[msgspec.json.encode(trace.workload)] = trace.workload
            else:
                others.add(trace.definition)
        except UsageError as error:
            raise UsageError(f"line {number} of {path} cannot be used: {error}") from None
    if not workloads:
        instead = f", but some of {min(others)}" if others else ""
        raise UsageError(f"{path} has no workload of {definition.name}{instead}")
    return list(workloads.values())


def _parse(text: str, expected: str) -> Any:
    try:
        return json.loads(text)  # msgspec refuses the Infinity that traces have as the error of a solution
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"it is not {expected}: {error}") from None


def _convert(content: Any, kind: type[Record]) -> Record:
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise UsageError(str(error)) from None


def _as_trace(content: Any, definition: Definition) -> Trace:
    if isinstance(content, dict) and "workload" in content:
        return _convert(content, Trace)
    return Trace(definition=definition.name, workload=_convert(content, WorkloadRecord))


def _check_operands(definition: Definition) -> None:
    for name in (*definition.axes, *definition.inputs):
        if not name.isidentifier():
            raise UsageError(f"{name!r} is not a name that Python allows")
    for name, operand in [*definition.inputs.items(), *definition.outputs.items()]:
        if operand.dtype.startswith("float4"):
            raise UsageError(f"{name} is {operand.dtype}, and the judge cannot compute with 4-bit floats")
        for size in operand.shape or ():
            if size not in definition.axes and not size.isdecimal():
                advice = f"; {suggest(size, definition.axes)}" if definition.axes else ""
                raise UsageError(f"the shape of {name} has '{size}', which is no axis{advice}")


def _check_reference(definition: Definition) -> None:
    try:
        names = source.bound_names(source.parse(definition.reference))
    except SyntaxError as error:
        raise UsageError(
            f"its reference is not valid Python: {source.describe_syntax_error(error)}"
        ) from None
    for function in filter(None, ["run", definition.custom_inputs_entrypoint]):
        if function not in names:
            raise UsageError(f"its reference does not define {function}")


def _check_axes(workload: WorkloadRecord, definition: Definition, axes: Axes) -> None:
    for name in workload.axes.keys() - definition.axes.keys():
        advice = f"; {suggest(name, axes.variable)}" if axes.variable else ""
        raise UsageError(f"the definition has no axis '{name}'{advice}")
    for name, size in workload.axes.items():
        if type(size) is not int or size < 0:
            raise UsageError(f"the axis {name} must be a whole number, not {size!r}")
    if missing := [name for name in axes.variable if name not in workload.axes]:
        raise UsageError(f"it gives no size for {' or '.join(missing)}")
    sizes = axes.sizes(workload.axes)
    for name, size in workload.axes.items():
        if size != sizes[name]:
            raise UsageError(f"it gives {name} as {size}, but the definition makes that {sizes[name]}")
    if constraint := axes.broken_constraint(sizes):
        raise UsageError(f"its axes break the constraint {constraint}")


def _check_inputs(workload: WorkloadRecord, definition: Definition) -> None:
    for name, given in workload.inputs.items():
        if name not in definition.inputs:
            raise UsageError(f"the definition has no input '{name}'; {suggest(name, definition.inputs)}")
        is_scalar = definition.inputs[name].shape is None
        if isinstance(given, ScalarInput) and not is_scalar:
            raise UsageError(f"it gives a scalar for {name}, which is a tensor")
        if isinstance(given, StoredInput) and is_scalar:
            raise UsageError(f"it gives a tensor for {name}, which is a scalar")
        if isinstance(given, CustomInput) and not definition.custom_inputs_entrypoint:
            raise UsageError(f"{name} is custom, but the definition has no custom_inputs_entrypoint")
