"""Finds the statements that a kernel needs for their side effects, though it uses no name they bind."""

from collections.abc import Iterator

import libcst as cst
from libcst.helpers import get_full_name_for_node

from evolve.bundling.source_file import SourceFile, root_of, walk

_Definition = cst.FunctionDef | cst.ClassDef
_OPERATORS = {"custom_op", "triton_op"}


class Effects:
    """The side effects of one file's top-level statements."""

    def __init__(self, file: SourceFile) -> None:
        self._file = file
        definitions = (statement for statement in file.statements if isinstance(statement, _Definition))
        self._definitions = {definition: definition.name.value for definition in definitions}
        self._calls = {statement: set(_called_by(statement)) for statement in file.statements}
        self._changes = {statement: set(_changed_by(statement)) for statement in file.statements}

    def on_name(self, name: str) -> list[cst.BaseStatement]:
        """Return the statements that fill in a global, directly or through a function of this file."""
        if name not in self._file.defined or name in self._definitions.values():
            return []
        writers = {
            function
            for statement, function in self._definitions.items()
            if statement in self._file.binders[name] or name in self._changes[statement]
        }
        return [
            statement
            for statement in self._file.statements
            if writers & self._calls[statement]
            or (statement not in self._definitions and name in self._changes[statement])
        ]

    def on_libraries(self) -> list[cst.BaseStatement]:
        """Return the statements that set Triton's allocator, or define operators in `torch.ops`."""
        wanted = {"set_allocator", *(_OPERATORS if "torch.ops." in self._file.module.code else ())}
        return [statement for statement in self._file.statements if wanted & self._calls[statement]]


def _called_by(statement: cst.BaseStatement) -> Iterator[str]:
    """Return the unqualified names of a statement's decorators, or of the calls whose result it drops."""
    if isinstance(statement, _Definition):
        called = [decorator.decorator for decorator in statement.decorators]
    else:
        called = [node.value for node in walk(statement) if isinstance(node, cst.Expr)]
    return ((get_full_name_for_node(callee) or "").rpartition(".")[2] for callee in called)


def _changed_by(statement: cst.BaseStatement) -> Iterator[str]:
    """Yield each variable that a statement may change in place, by item, attribute or method."""
    for node in walk(statement):
        match node:
            case cst.AssignTarget(target=part) | cst.AugAssign(target=part) | cst.Expr(cst.Call(func=part)):
                if not isinstance(part, cst.Name) and (root := root_of(part)):
                    yield root.value
