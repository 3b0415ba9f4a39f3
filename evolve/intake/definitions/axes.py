"""Works out a definition's sizes from a workload's axes, and tests them against its constraints."""

import ast
from collections.abc import Mapping
from functools import cache
from graphlib import CycleError, TopologicalSorter
from types import CodeType

from evolve.core.errors import UsageError, suggest
from evolve.intake.definitions.schema import ConstantAxis, Definition, DerivedAxis, VariableAxis

_ARITHMETIC = (
    *(ast.Expression, ast.Name, ast.Load, ast.Constant),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)


class Axes:
    """A definition's axes. The constructor raises UsageError if one cannot be computed."""

    def __init__(self, definition: Definition) -> None:
        axes = definition.axes
        self.variable = [name for name, axis in axes.items() if isinstance(axis, VariableAxis)]
        self.constant = {name: axis.value for name, axis in axes.items() if isinstance(axis, ConstantAxis)}
        formulas = {name: axis.expression for name, axis in axes.items() if isinstance(axis, DerivedAxis)}
        for name, formula in formulas.items():
            if not _is_arithmetic(formula):
                raise UsageError(f"the axis {name} must be arithmetic on other axes, not {formula!r}")
            for unknown in _names(formula) - axes.keys():
                raise UsageError(f"the axis {name} uses '{unknown}', which is none; {suggest(unknown, axes)}")
        try:
            order = TopologicalSorter({name: _names(formula) for name, formula in formulas.items()})
            self.derived = {name: formulas[name] for name in order.static_order() if name in formulas}
        except CycleError as error:
            raise UsageError(f"the axis {error.args[1][0]} is defined by itself") from None
        self._constraints = {text: _names(text) for text in definition.constraints or ()}
        self._inputs = set(definition.inputs)

    def sizes(self, given: Mapping[str, int]) -> dict[str, int]:
        """Return the size of every axis, from those of the variable ones."""
        sizes = self.constant | {name: given[name] for name in self.variable}
        for name, formula in self.derived.items():
            size = _evaluate(formula, sizes)
            if type(size) is not int or size < 0:
                raise UsageError(f"the axis {name} is {formula}, which gives {size!r} and not a size")
            sizes[name] = size
        return sizes

    def broken_constraint(self, sizes: Mapping[str, int]) -> str | None:
        """Return a constraint that these sizes break. Those on an input are left to the reference."""
        testable = (text for text, names in self._constraints.items() if names <= sizes.keys())
        return next((text for text in testable if _is_arithmetic(text) and not _evaluate(text, sizes)), None)

    def binding_constraint(self, axis: str) -> str | None:
        """Return a constraint that may keep a variable axis from changing alone."""
        for text, names in self._constraints.items():
            sources = self._sources(names)
            if axis in sources and (len(sources) > 1 or not _is_arithmetic(text)):
                return text
        return None

    def is_constrained(self, axis: str) -> bool:
        """Return whether any constraint depends on a variable axis."""
        return any(axis in self._sources(names) for names in self._constraints.values())

    def _sources(self, names: set[str]) -> set[str]:
        """Return the variable axes and the inputs that some names depend on."""
        through = (self._sources(_names(self.derived[name])) for name in names & self.derived.keys())
        return (names & {*self.variable, *self._inputs}).union(*through)


@cache
def _parse(expression: str) -> ast.Expression:
    try:
        return ast.parse(expression.strip(), mode="eval")
    except (SyntaxError, ValueError):
        raise UsageError(f"{expression!r} is not a Python expression") from None


def _names(expression: str) -> set[str]:
    return {node.id for node in ast.walk(_parse(expression)) if isinstance(node, ast.Name)}


@cache
def _is_arithmetic(expression: str) -> bool:
    return all(isinstance(node, _ARITHMETIC) for node in ast.walk(_parse(expression)))


@cache
def _compiled(expression: str) -> CodeType:
    return compile(_parse(expression), "<axes>", "eval")


def _evaluate(expression: str, sizes: Mapping[str, int]) -> object:
    try:
        return eval(_compiled(expression), {}, sizes)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise UsageError(f"{expression} cannot be computed: {error}") from None
