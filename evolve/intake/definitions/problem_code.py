"""Writes the source of the problem for a definition: its reference, and then what makes the inputs."""

import ast
import keyword
import re
import textwrap
from collections.abc import Collection, Mapping, Sequence

from evolve.core import source
from evolve.core.errors import UsageError
from evolve.core.records import Range
from evolve.intake.definitions.axes import Axes
from evolve.intake.definitions.schema import (
    CustomInput,
    Definition,
    Operand,
    Scalar,
    ScalarInput,
    StoredInput,
    WorkloadRecord,
)
from evolve.intake.input_generators import literal
from evolve.intake.problem_file import dict_code, recorded_inputs_code, sizes_code
from evolve.problems.library import DEFINITION_NAME
from evolve.problems.samples import Arguments
from evolve.utils.text import one_line

_TEMPLATE = """{reference}


{constant} = {name}  # `evolve export --format solution` repeats it


class Model(torch.nn.Module):
{description}    def forward({parameters}):
        return run({passed})


def get_inputs({defaults}):
{body}
{sizes}"""
_OUR_NAMES = {
    *(DEFINITION_NAME, "Model", "get_shapes", "get_ranges"),
    *(f"get_{kind}inputs" for kind in ("", "init_", "structured_", "recorded_", "fixed_")),
}
_SHAPE_KEYS = {"dtype", "weight"}  # these mean something else in an entry of get_shapes
_INTEGER_BOUNDS = {"int8": 128, "int16": 1024, "int32": 1024, "int64": 1024}  # as both benchmarks draw them


class ProblemCode:
    """The source of a problem for a definition and its workloads."""

    def __init__(
        self, definition: Definition, workloads: Sequence[WorkloadRecord], *, draws_floats: bool
    ) -> None:
        """With `draws_floats`, a float input gets random values even if every workload stores it."""
        self._definition = definition
        self._axes = Axes(definition)
        self._reference, renamed = _without_our_names(definition.reference)
        entry_point = definition.custom_inputs_entrypoint or ""
        self._entry_point = renamed.get(entry_point, entry_point)
        self._custom = _inputs_of_kind(CustomInput, "custom", workloads)
        self._scalars = {
            name: [_scalar(workload, name) for workload in workloads]
            for name in _inputs_of_kind(ScalarInput, "a scalar", workloads)
        }
        self._varying = [name for name, values in self._scalars.items() if len(set(map(repr, values))) > 1]
        # Indices and lengths that are drawn at random would fit neither each other nor the sizes.
        self.recorded = [
            name
            for name, operand in definition.inputs.items()
            if not (operand.is_float and draws_floats)
            and all(isinstance(workload.inputs.get(name), StoredInput) for workload in workloads)
        ]

    def key(self, name: str) -> str:
        """Return the name that an axis or a scalar has in `get_inputs`."""
        return _unless_taken(name, {*_SHAPE_KEYS, "torch", "custom", self._entry_point})

    def arguments(self, workload: WorkloadRecord) -> Arguments:
        """Return what `get_inputs` takes for a workload."""
        sizes: Arguments = {self.key(name): workload.axes[name] for name in self._axes.variable}
        return sizes | {self.key(name): _scalar(workload, name) for name in self._varying}

    def text(self, shapes: Sequence[Arguments], ranges: Mapping[str, Range]) -> str:
        """Return the source, for some entries of `get_shapes`."""
        names = [_unless_taken(name, {"self", "run"}) for name in self._definition.inputs]
        defaults = {name: value for name, value in shapes[0].items() if name != "weight"}
        imports = "" if "torch" in source.bound_names(source.parse(self._reference)) else "\n\nimport torch"
        code = _TEMPLATE.format(
            reference=self._reference.strip("\n") + imports,
            constant=DEFINITION_NAME,
            name=literal(self._definition.name),
            description=textwrap.indent(self._description(), " " * 4),
            parameters=", ".join(["self", *names]),
            passed=", ".join(names),
            defaults=", ".join(f"{name}={literal(value)}" for name, value in defaults.items()),
            body=textwrap.indent("\n".join(self._body()), " " * 4),
            sizes=sizes_code(shapes, ranges, "workloads"),
        )
        positions = [at for at, name in enumerate(self._definition.inputs) if name in self.recorded]
        return code + recorded_inputs_code(positions)

    def _description(self) -> str:
        """Return comments with the definition's own words and its constraints."""
        constraints = (f"Constraint: {text}" for text in self._definition.constraints or ())
        paragraphs = [self._definition.description or "", *constraints]
        return "".join(f"# {line}\n" for text in paragraphs for line in textwrap.wrap(one_line(text), 100))

    def _body(self) -> list[str]:
        lines = [f"{self.key(name)} = {size}" for name, size in self._axes.constant.items()]
        lines += [f"{self.key(name)} = {self._with_keys(text)}" for name, text in self._axes.derived.items()]
        if self._custom:
            known = {name: self.key(name) for name in self._definition.axes}
            known |= {name: self._input(name) for name in self._scalars}
            lines.append(f"custom = {self._entry_point}({dict_code(known)}, torch.get_default_device())")
        lines.append("return [")
        for name, operand in self._definition.inputs.items():
            words = f": {one_line(operand.description)}" if operand.description else ""
            origin = ", whose values come from samples.pt" if name in self.recorded else ""
            lines.append(f"    {self._input(name)},  # {name}{origin}{words}")
        return [*lines, "]"]

    def _with_keys(self, expression: str) -> str:
        for node in ast.walk(tree := ast.parse(expression.strip(), mode="eval")):
            if isinstance(node, ast.Name):
                node.id = self.key(node.id)
        return ast.unparse(tree)

    def _input(self, name: str) -> str:
        """Return the code that makes one input."""
        operand = self._definition.inputs[name]
        if name in self._custom:
            return f"custom[{literal(name)}]"
        if name in self._scalars:
            return self.key(name) if name in self._varying else literal(self._scalars[name][0])
        if operand.shape is None:
            return f"{_random(operand, '[]', ', device=' + literal('cpu'))}.item()"
        sizes = (
            self.key(size) if size in self._definition.axes else str(int(size)) for size in operand.shape
        )
        shape = f"[{', '.join(sizes)}]"
        if name in self.recorded:
            return f"torch.zeros({shape}, dtype=torch.{operand.dtype})"
        return _random(operand, shape)


def _random(operand: Operand, shape: str, more: str = "") -> str:
    dtype = f"torch.{operand.dtype}"
    if operand.dtype.startswith("float8"):
        return f"torch.randn({shape}{more}).to({dtype})"
    if operand.is_float:
        return f"torch.randn({shape}, dtype={dtype}{more})"
    bound = _INTEGER_BOUNDS.get(operand.dtype)
    return f"torch.randint({f'{-bound}, {bound}' if bound else 2}, {shape}, dtype={dtype}{more})"


def _inputs_of_kind(kind: type, words: str, workloads: Sequence[WorkloadRecord]) -> list[str]:
    """Return the inputs that the workloads give in one way. One function makes them, so all must agree."""
    found = {
        name: None for each in workloads for name, given in each.inputs.items() if isinstance(given, kind)
    }
    for name in found:
        for workload in workloads:
            if not isinstance(workload.inputs.get(name), kind):
                raise UsageError(f"{name} is {words} in some workloads, but not in {workload.uuid}")
    return list(found)


def _scalar(workload: WorkloadRecord, name: str) -> Scalar:
    given = workload.inputs[name]
    assert isinstance(given, ScalarInput)
    return given.value


def _without_our_names(reference: str) -> tuple[str, dict[str, str]]:
    """Return a reference in which the names that a problem needs are changed, and the new names."""
    renamed = {name: f"{name}_" for name in _OUR_NAMES & set(source.bound_names(source.parse(reference)))}
    for old, new in renamed.items():
        reference = re.sub(rf"(?<![\w.]){old}\b", new, reference)
    return reference, renamed


def _unless_taken(name: str, taken: Collection[str]) -> str:
    return f"{name}_" if name in taken or keyword.iskeyword(name) else name
