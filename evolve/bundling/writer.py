"""Writes a linked bundle: its imports first, then each module's statements, those that others need first."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

import libcst as cst
from libcst import matchers as m

from evolve.bundling.resolver import Resolver, Symbol
from evolve.bundling.unit import Import, ImportNode, Unit, imports_of, walk

_ONLY_IMPORTS = m.SimpleStatementLine(body=[m.AtLeastN(m.Import() | m.ImportFrom(), n=1)])
_DOCSTRING = m.SimpleStatementLine(body=[m.Expr(m.SimpleString() | m.ConcatenatedString())])
_NOTICE = re.compile(r"licen[cs]e|copyright", re.IGNORECASE)


@dataclass(frozen=True)
class Links:
    resolver: Resolver
    taken: dict[Unit, set[cst.BaseStatement]]
    names: dict[Symbol, str]
    renames: dict[cst.CSTNode, str]  # each use of a symbol


def write(main: Unit, links: Links) -> str:
    imports: set[str] = set()
    sections = []
    for unit in _in_order(main, links):
        editor, lines = _Editor(unit, links), []
        for statement in filter(links.taken[unit].__contains__, unit.statements):
            if m.matches(statement, _ONLY_IMPORTS) and not editor.assigns(statement):
                imports.update(line for node in _imports_in(statement) for line in editor.lines_for(node))
            elif not m.matches(statement, _DOCSTRING):
                alone = unit.module.with_changes(header=(), body=[statement.visit(editor)], footer=())
                lines.append(alone.with_changes(has_trailing_newline=True).code)
        if lines:
            sections.append(("" if unit is main else _heading(unit)) + "".join(lines).strip("\n"))
    docstring = main.module.get_docstring(clean=False)
    top = "\n\n".join(filter(None, [docstring and f'"""{docstring}"""', *_groups(imports)]))
    return "\n\n\n".join(filter(None, [top, *sections])) + "\n"


class _Editor(cst.CSTTransformer):
    def __init__(self, unit: Unit, links: Links) -> None:
        super().__init__()
        self._unit = unit
        self._links = links

    def on_leave(self, original_node, updated_node):  # type: ignore[no-untyped-def]
        if name := self._links.renames.get(original_node):
            return cst.Name(name, lpar=updated_node.lpar, rpar=updated_node.rpar)
        if isinstance(original_node, ImportNode):
            lines = self.lines_for(original_node)
            if lines != [one.code(one.bound) for one in imports_of(original_node)]:
                line = cst.parse_statement("; ".join(lines) or "pass")
                return cst.FlattenSentinel(cst.ensure_type(line, cst.SimpleStatementLine).body)
        return updated_node

    def assigns(self, statement: cst.BaseStatement) -> bool:
        """Whether an import must stay in its place, for its name has other bindings too."""
        bound = (one.bound for node in _imports_in(statement) for one in imports_of(node))
        return any(Symbol(name, self._unit, self._unit) in self._links.names for name in bound)

    def lines_for(self, node: ImportNode) -> list[str]:
        at_top = self._unit.scopes.get(node) is self._unit.scopes[self._unit.module]
        return list(filter(None, (self._line_for(one, at_top=at_top) for one in imports_of(node))))

    def _line_for(self, one: Import, *, at_top: bool) -> str | None:
        unit, resolver, names = self._unit, self._links.resolver, self._links.names
        own = names.get(Symbol(one.bound, unit, unit)) if at_top else None
        if resolver.module_of(unit, one):
            source = own and resolver.follow(unit, one)
            return f"{own} = {names[source]}" if isinstance(source, Symbol) else None
        if not at_top or one.attribute == "*" or one.module == "__future__":
            return one.code(one.bound)
        name = own or names.get(Symbol(one.bound, one.target, unit))
        return one.code(name) if name else None


def _imports_in(statement: cst.BaseStatement) -> Iterator[ImportNode]:
    return (node for node in walk(statement) if isinstance(node, ImportNode))


def _in_order(main: Unit, links: Links) -> list[Unit]:
    """By what each needs while it is being imported; what its functions need can come later."""
    homes = {name: symbol.home for symbol, name in links.names.items() if isinstance(symbol.owner, Unit)}
    sorter: TopologicalSorter[Unit] = TopologicalSorter()
    for unit in reversed(links.taken):
        names = (links.renames.get(node) for one in links.taken[unit] for node in _run_at_import(one))
        used = {homes[name] for name in names if name in homes}
        sorter.add(unit, *(one for one in links.taken if one in used and one is not unit))
    try:
        order = list(sorter.static_order())
    except CycleError:
        order = list(reversed(links.taken))
    return [*(unit for unit in order if unit is not main), main]


def _run_at_import(statement: cst.BaseStatement) -> list[cst.CSTNode]:
    nodes = walk(statement)
    bodies = (node.body for node in nodes if isinstance(node, cst.FunctionDef))
    later = {inner for body in bodies for inner in walk(body)}
    return [node for node in nodes if node not in later]


def _heading(unit: Unit) -> str:
    """Where the code is from, with any notice of its licence."""
    comments = "\n".join(line.comment.value.lstrip("# ") for line in unit.module.header if line.comment)
    notices = [text for text in (comments, unit.module.get_docstring() or "") if _NOTICE.search(text)]
    lines = [f"From {unit.name}.", *(line for text in notices for line in text.splitlines())]
    return "".join(f"# {line}".rstrip() + "\n" for line in lines) + "\n"


def _groups(imports: set[str]) -> list[str]:
    """As isort has them."""
    groups: list[list[str]] = [[], [], []]
    for line in sorted(imports, key=lambda line: (line.startswith("from"), line)):
        package = line.split()[1].partition(".")[0]
        groups[0 if package == "__future__" else 1 if package in sys.stdlib_module_names else 2].append(line)
    return ["\n".join(group) for group in groups]
