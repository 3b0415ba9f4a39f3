"""Writes some steps as a function of their inputs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.nn import functional

from evolve.core.source import digest
from evolve.models.tracing.arguments import Opaque
from evolve.models.tracing.tracer import Step, Tracer, Value
from evolve.tensors import trees

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "matmul": "@", "__pow__": "**"}


@dataclass(frozen=True)
class Program:
    """Its inputs are {0}, {1} and so on, so what they are called does not tell two programs apart."""

    lines: tuple[str, ...]
    results: tuple[str, ...]
    arity: int

    @cached_property
    def digest(self) -> str:
        return digest(self.lines, self.results, self.arity)

    def statements(self, inputs: Sequence[str]) -> list[str]:
        return [line.format(*inputs) for line in self.lines]

    def function(self) -> Callable[..., list[torch.Tensor]]:
        inputs = [f"x{number}" for number in range(self.arity)]
        body = [*self.statements(inputs), f"return [{', '.join(self.results)}]"]
        scope: dict[str, Any] = {"torch": torch, "F": functional}
        exec("\n    ".join([f"def run({', '.join(inputs)}):", *body]), scope)
        return scope["run"]  # type: ignore[no-any-return]


def write(
    tracer: Tracer,
    start: int,
    arguments: Sequence[torch.Tensor],
    weights: Mapping[str, torch.Tensor],
    results: Sequence[torch.Tensor],
) -> tuple[Program, list[str]]:
    """Of the steps from `start` on, with the names of the weights that it takes after the arguments.

    Raises Opaque unless the results are new, separate tensors that follow from those inputs alone.
    """
    steps = tracer.steps[start:]
    read = (trees.leaves([step.arguments, step.keywords], "").values() for step in steps)
    known = {tracer.value_of(tensor): name for name, tensor in weights.items()}
    given = list(map(tracer.value_of, arguments))
    values = dict.fromkeys(leaf for leaves in read for leaf in leaves if isinstance(leaf, Value))
    used = [known[value] for value in values if value in known and value not in given]
    inputs = [*arguments, *(weights[name] for name in used)]
    made = list(map(tracer.value_of, results))
    changed = {one.memory for one in made} | {memory for step in steps for memory in step.written}
    if not (inputs and made) or len(set(given)) < len(given) or len({one.memory for one in made}) < len(made):
        raise Opaque
    if any(tracer.value_of(one).memory in changed or not one.numel() for one in inputs):
        raise Opaque
    writer = _Writer([tracer.value_of(one) for one in inputs], inputs)
    lines = tuple(map(writer.line, steps))
    return Program(lines, tuple(map(writer.text, made)), len(inputs)), used


class _Writer:
    def __init__(self, values: Sequence[Value], inputs: Sequence[torch.Tensor]) -> None:
        self._names = {value: f"{{{number}}}" for number, value in enumerate(values)}
        self._arity = len(inputs)
        self._device = inputs[0].device
        # As the judge's float64 run needs, the inputs' own dtypes are no constants.
        floats = [(one.dtype, number) for number, one in enumerate(inputs) if one.is_floating_point()]
        self._dtypes = {dtype: f"{{{number}}}.dtype" for dtype, number in reversed(floats)}

    def line(self, step: Step) -> str:
        if step.function is None:
            raise Opaque
        if step.function == "Tensor.__setitem__":
            target, index, value = step.arguments
            return f"{self.text(target)}[{self._index(index)}] = {self.text(value)}"
        expression = self._expression(step.function, step)
        if isinstance(step.result, Value) and step.result in self._names and step.written:
            return expression
        return f"{self._target(step.result)} = {expression}"

    def text(self, value: Any) -> str:
        match value:
            case Value() if value in self._names:
                return self._names[value]
            case float() if not math.isfinite(value):
                return "torch.nan" if math.isnan(value) else f"{'-' * (value < 0)}torch.inf"
            case torch.dtype():
                return self._dtypes.get(value, str(value))
            case torch.device() | str() if str(value) in (str(self._device), self._device.type):
                return "{0}.device"
            case bool() | torch.memory_format() | torch.layout() | None:
                return str(value)
            case int() | float() | complex() | str():
                kind: Any = next(one for one in (int, float, complex, str) if isinstance(value, one))
                return repr(kind(value)).replace("{", "{{").replace("}", "}}")
            case tuple():
                return f"({', '.join(map(self.text, value))}{',' * (len(value) == 1)})"
            case list():
                return f"[{', '.join(map(self.text, value))}]"
        raise Opaque

    def _expression(self, function: str, step: Step) -> str:
        space, _, name = function.partition(".")
        if function == "Tensor.__getitem__":
            return f"{self.text(step.arguments[0])}[{self._index(step.arguments[1])}]"
        arguments = list(map(self.text, step.arguments))
        if space == "Tensor" and name.endswith(".__get__"):
            return f"{arguments[0]}.{name.removesuffix('.__get__')}"
        if space == "Tensor" and name in _INFIX and len(arguments) == 2 and not step.keywords:
            return f" {_INFIX[name]} ".join(arguments)
        arguments += [f"{key}={self.text(one)}" for key, one in step.keywords if key != "_stacklevel"]
        if space != "Tensor":
            return f"{function}({', '.join(arguments)})"
        # The judge's copies of the inputs have other strides, which `view` might refuse.
        return (
            f"{arguments[0]}.{'reshape' if _only_reshapes(name, step) else name}({', '.join(arguments[1:])})"
        )

    def _index(self, index: Any) -> str:
        if isinstance(index, slice):
            parts = ("" if one is None else self.text(one) for one in (index.start, index.stop, index.step))
            return ":".join(parts).removesuffix(":")
        if isinstance(index, tuple) and index:
            return ", ".join(map(self._index, index)) + "," * (len(index) == 1)
        return "..." if index is ... else self.text(index)

    def _target(self, result: Any) -> str:
        if isinstance(result, tuple | list):
            return f"({', '.join(map(self._target, result))}{',' * (len(result) == 1)})"
        if not isinstance(result, Value):
            return "_"
        return self._names.setdefault(result, f"t{len(self._names) - self._arity + 1}")


def _only_reshapes(name: str, step: Step) -> bool:
    return name == "view" and not step.keywords and not isinstance(step.arguments[-1], torch.dtype)
