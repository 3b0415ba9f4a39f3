"""The statements of a module that a kernel needs for what they do, though they bind no name that it uses."""

from collections.abc import Iterator

import libcst as cst
from libcst.helpers import get_full_name_for_node

from evolve.bundling.unit import Unit, root_of, walk

_Definition = cst.FunctionDef | cst.ClassDef
_OPERATORS = {"custom_op", "triton_op"}


class Effects:
    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._definitions = {one: one.name.value for one in unit.statements if isinstance(one, _Definition)}
        self._runs = {one: set(_run_by(one)) for one in unit.statements}
        self._changes = {one: set(_changed_by(one)) for one in unit.statements}

    def on(self, name: str) -> list[cst.BaseStatement]:
        """Those that fill in a table or a global, if only through a function of this module."""
        if name not in self._unit.defined or name in self._definitions.values():
            return []
        agents = {
            function
            for one, function in self._definitions.items()
            if one in self._unit.binders[name] or name in self._changes[one]
        }
        return [
            one
            for one in self._unit.statements
            if agents & self._runs[one] or (one not in self._definitions and name in self._changes[one])
        ]

    def on_libraries(self) -> list[cst.BaseStatement]:
        """Those that give Triton its allocator, or define what lies behind `torch.ops`."""
        wanted = {"set_allocator", *(_OPERATORS if "torch.ops." in self._unit.module.code else ())}
        return [one for one in self._unit.statements if wanted & self._runs[one]]


def _run_by(statement: cst.BaseStatement) -> Iterator[str]:
    """The last part of the name of each function that it calls for its effect, or is decorated with."""
    if isinstance(statement, _Definition):
        called = [one.decorator for one in statement.decorators]
    else:
        called = [node.value for node in walk(statement) if isinstance(node, cst.Expr)]
    return ((get_full_name_for_node(one) or "").rpartition(".")[2] for one in called)


def _changed_by(statement: cst.BaseStatement) -> Iterator[str]:
    for node in walk(statement):
        match node:
            case cst.AssignTarget(target=part) | cst.AugAssign(target=part) | cst.Expr(cst.Call(func=part)):
                if not isinstance(part, cst.Name) and (root := root_of(part)):
                    yield root.value
