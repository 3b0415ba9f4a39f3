"""Parses one Python file, and indexes the names that each top-level statement binds."""

from collections import defaultdict
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path

import libcst as cst
from libcst import matchers as m
from libcst.helpers import get_full_name_for_node
from libcst.metadata import (
    BaseAssignment,
    BuiltinAssignment,
    GlobalScope,
    ImportAssignment,
    MetadataWrapper,
    ScopeProvider,
)

from evolve.bundling.recorders import without_recorders
from evolve.core import source as python
from evolve.core.errors import UsageError

ImportNode = cst.Import | cst.ImportFrom
_RUN_AS_A_SCRIPT = m.If(test=m.Comparison(left=m.Name("__name__")))


@dataclass(frozen=True)
class Import:
    """One name of an import statement."""

    module: str
    level: int  # its leading dots
    attribute: str | None
    alias: str | None

    @property
    def bound(self) -> str:
        """The name that the import binds."""
        return self.alias or self.attribute or self.module.partition(".")[0]

    @property
    def target(self) -> str:
        """The dotted name of what is imported."""
        if self.attribute:
            return f"{self.module}.{self.attribute}"
        return self.module if self.alias else self.bound

    def code(self, bound: str) -> str:
        """Return the statement that imports it under the name `bound`."""
        module = "." * self.level + self.module
        start = f"from {module} import {self.attribute}" if self.attribute else f"import {module}"
        return start if bound == self.bound and not self.alias else f"{start} as {bound}"


def imports_of(node: ImportNode) -> list[Import]:
    """Return the names of an import statement, one by one."""
    if isinstance(node, cst.Import):
        return [Import(alias.evaluated_name, 0, None, alias.evaluated_alias) for alias in node.names]
    module, level = (node.module and get_full_name_for_node(node.module)) or "", len(node.relative)
    if isinstance(node.names, cst.ImportStar):
        return [Import(module, level, "*", None)]
    return [Import(module, level, alias.evaluated_name, alias.evaluated_alias) for alias in node.names]


class SourceFile:
    """A parsed Python file, with its scopes and the statements that bind each global name."""

    def __init__(self, name: str, source: str, path: Path | None = None) -> None:
        self.name = name
        self.path = path
        try:
            python.parse(source)
        except SyntaxError as error:
            raise UsageError(
                f"the module {name} is not valid Python: {python.describe_syntax_error(error)}"
            ) from None
        try:
            module = without_recorders(cst.parse_module(source.replace("\r\n", "\n")))
            wrapper = MetadataWrapper(module, unsafe_skip_copy=True)  # no node of a parse occurs twice
            self.scopes = wrapper.resolve(ScopeProvider)
        except (cst.ParserSyntaxError, RecursionError) as error:
            raise UsageError(f"cannot parse the module {name}: {str(error).splitlines()[0]}") from None
        self.module = wrapper.module
        self.statements = [node for node in self.module.body if not m.matches(node, _RUN_AS_A_SCRIPT)]
        self.binders: dict[str, list[cst.BaseStatement]] = defaultdict(list)
        self.imports: dict[str, list[Import]] = defaultdict(list)  # at module level, by the bound name
        self.defined: set[str] = set()  # the names that something other than an import binds
        self._referents = {
            root: set(access.referents)
            for scope in set(self.scopes.values())
            if scope
            for access in scope.accesses
            if (root := root_of(access.node))
        }
        self._index()

    def _index(self) -> None:
        scope = self.scopes[self.module]
        assert scope
        stores = {getattr(assignment, "node", None): assignment.name for assignment in scope.assignments}
        for statement in self.statements:
            for node in walk(statement):
                if isinstance(node, ImportNode) and self.scopes.get(node) is scope:
                    for imported in imports_of(node):
                        self.imports[imported.bound].append(imported)
                        self.binders[imported.bound].append(statement)
                elif node in stores:
                    self.defined.add(stores[node])
                    self.binders[stores[node]].append(statement)

    def is_global(self, name: cst.Name) -> bool:
        """Return whether this occurrence is a variable that is looked up, or bound, at module level."""
        if self.scopes.get(name) is None:
            return False
        assignments = self._assignments(name)
        return not assignments or any(map(_is_global, assignments))

    def inner_import(self, name: cst.Name) -> Import | None:
        """Return the import inside a function that this occurrence refers to, if any."""
        for assignment in self._assignments(name) if self.scopes.get(name) else ():
            if isinstance(assignment, ImportAssignment) and isinstance(assignment.node, ImportNode):
                imports = imports_of(assignment.node)
                return next((imported for imported in imports if imported.bound == name.value), None)
        return None

    def hides(self, name: str, node: cst.CSTNode) -> bool:
        """Return whether a local variable at this node would shadow a global of that name."""
        scope = self.scopes.get(node)
        return any(
            not (_is_global(assignment) or isinstance(assignment, ImportAssignment))
            for assignment in (scope[name] if scope else ())
        )

    def _assignments(self, name: cst.Name) -> set[BaseAssignment]:
        scope = self.scopes[name]
        return self._referents.get(name) or (scope[name.value] if scope else set())


def walk(node: cst.CSTNode) -> list[cst.CSTNode]:
    """Return a node and its descendants, parents first. A visitor is slower, because it rebuilds the tree."""
    nodes = [node]
    for name in _fields(type(node)):
        value = getattr(node, name)
        for child in value if isinstance(value, list | tuple) else [value]:
            if _fields(child.__class__):
                nodes += walk(child)
    return nodes


@cache
def _fields(kind: type) -> list[str]:
    return [field.name for field in fields(kind)] if issubclass(kind, cst.CSTNode) else []


def root_of(node: cst.CSTNode) -> cst.Name | None:
    """Return the `a` of `a.b[c].d`."""
    while isinstance(node, cst.Attribute | cst.Subscript):
        node = node.value
    return node if isinstance(node, cst.Name) else None


def _is_global(assignment: BaseAssignment) -> bool:
    return isinstance(assignment.scope, GlobalScope) or isinstance(assignment, BuiltinAssignment)
