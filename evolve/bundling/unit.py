"""One Python file, read: what each top-level statement binds, and which names in it are the module's."""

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
        return self.alias or self.attribute or self.module.partition(".")[0]

    @property
    def target(self) -> str:
        """What the bound name stands for."""
        if self.attribute:
            return f"{self.module}.{self.attribute}"
        return self.module if self.alias else self.bound

    def code(self, bound: str) -> str:
        module = "." * self.level + self.module
        start = f"from {module} import {self.attribute}" if self.attribute else f"import {module}"
        return start if bound == self.bound and not self.alias else f"{start} as {bound}"


def imports_of(node: ImportNode) -> list[Import]:
    if isinstance(node, cst.Import):
        return [Import(one.evaluated_name, 0, None, one.evaluated_alias) for one in node.names]
    module, level = (node.module and get_full_name_for_node(node.module)) or "", len(node.relative)
    if isinstance(node.names, cst.ImportStar):
        return [Import(module, level, "*", None)]
    return [Import(module, level, one.evaluated_name, one.evaluated_alias) for one in node.names]


class Unit:
    def __init__(self, name: str, source: str, path: Path | None = None) -> None:
        self.name = name
        self.path = path
        try:
            python.parse(source)
        except SyntaxError as error:
            raise UsageError(f"the module {name} is not valid Python: {python.describe(error)}") from None
        try:
            module = without_recorders(cst.parse_module(source.replace("\r\n", "\n")))
            wrapper = MetadataWrapper(module, unsafe_skip_copy=True)  # no node of a parse occurs twice
            self.scopes = wrapper.resolve(ScopeProvider)
        except (cst.ParserSyntaxError, RecursionError) as error:
            raise UsageError(f"cannot take the module {name} apart: {str(error).splitlines()[0]}") from None
        self.module = wrapper.module
        self.statements = [one for one in self.module.body if not m.matches(one, _RUN_AS_A_SCRIPT)]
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
        stores = {getattr(one, "node", None): one.name for one in scope.assignments}
        for statement in self.statements:
            for node in walk(statement):
                if isinstance(node, ImportNode) and self.scopes.get(node) is scope:
                    for one in imports_of(node):
                        self.imports[one.bound].append(one)
                        self.binders[one.bound].append(statement)
                elif node in stores:
                    self.defined.add(stores[node])
                    self.binders[stores[node]].append(statement)

    def is_global(self, name: cst.Name) -> bool:
        """Whether this occurrence is a variable that is looked up, or bound, at module level."""
        if self.scopes.get(name) is None:
            return False
        found = self._assignments(name)
        return not found or any(isinstance(one.scope, GlobalScope) or _is_builtin(one) for one in found)

    def inner_import(self, name: cst.Name) -> Import | None:
        """The import inside a function that this occurrence refers to."""
        for one in self._assignments(name) if self.scopes.get(name) else ():
            if isinstance(one, ImportAssignment) and isinstance(one.node, ImportNode):
                return next((each for each in imports_of(one.node) if each.bound == name.value), None)
        return None

    def hides(self, name: str, at: cst.CSTNode) -> bool:
        """Whether a local variable there would hide a global of that name."""
        scope = self.scopes.get(at)
        return any(
            not (isinstance(one.scope, GlobalScope) or isinstance(one, ImportAssignment) or _is_builtin(one))
            for one in (scope[name] if scope else ())
        )

    def _assignments(self, name: cst.Name) -> set[BaseAssignment]:
        scope = self.scopes[name]
        return self._referents.get(name) or (scope[name.value] if scope else set())


def walk(node: cst.CSTNode) -> list[cst.CSTNode]:
    """Each node before its children. A visitor would be slower, for it rebuilds the tree."""
    nodes = [node]
    for name in _fields(type(node)):
        value = getattr(node, name)
        for child in value if isinstance(value, list | tuple) else [value]:
            if _fields(child.__class__):
                nodes += walk(child)
    return nodes


@cache
def _fields(kind: type) -> list[str]:
    return [one.name for one in fields(kind)] if issubclass(kind, cst.CSTNode) else []


def root_of(node: cst.CSTNode) -> cst.Name | None:
    """The `a` of `a.b[c].d`."""
    while isinstance(node, cst.Attribute | cst.Subscript):
        node = node.value
    return node if isinstance(node, cst.Name) else None


def _is_builtin(assignment: BaseAssignment) -> bool:
    return isinstance(assignment, BuiltinAssignment)
