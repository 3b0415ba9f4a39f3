"""Writes a linked bundle: the imports, and then each file's statements in dependency order."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

import libcst as cst
from libcst import matchers as m

from evolve.bundling.resolver import Resolver, Symbol
from evolve.bundling.source_file import Import, ImportNode, SourceFile, imports_of, walk

_ONLY_IMPORTS = m.SimpleStatementLine(body=[m.AtLeastN(m.Import() | m.ImportFrom(), n=1)])
_DOCSTRING = m.SimpleStatementLine(body=[m.Expr(m.SimpleString() | m.ConcatenatedString())])
_NOTICE = re.compile(r"licen[cs]e|copyright", re.IGNORECASE)


@dataclass(frozen=True)
class Links:
    """The statements that a bundle includes, and the names of its symbols."""

    resolver: Resolver
    included: dict[SourceFile, set[cst.BaseStatement]]
    names: dict[Symbol, str]
    renames: dict[cst.CSTNode, str]  # each use of a symbol


def write(main: SourceFile, links: Links) -> str:
    """Return the bundle's source."""
    imports: set[str] = set()
    sections = []
    for file in _in_order(main, links):
        editor, lines = _Editor(file, links), []
        for statement in filter(links.included[file].__contains__, file.statements):
            if m.matches(statement, _ONLY_IMPORTS) and not editor.assigns(statement):
                imports.update(line for node in _imports_in(statement) for line in editor.lines_for(node))
            elif not m.matches(statement, _DOCSTRING):
                as_module = file.module.with_changes(header=(), body=[statement.visit(editor)], footer=())
                lines.append(as_module.with_changes(has_trailing_newline=True).code)
        if lines:
            sections.append(("" if file is main else _heading(file)) + "".join(lines).strip("\n"))
    docstring = main.module.get_docstring(clean=False)
    top = "\n\n".join(filter(None, [docstring and f'"""{docstring}"""', *_import_groups(imports)]))
    return "\n\n\n".join(filter(None, [top, *sections])) + "\n"


class _Editor(cst.CSTTransformer):
    """Renames the symbols in one file's statements, and rewrites its imports."""

    def __init__(self, file: SourceFile, links: Links) -> None:
        super().__init__()
        self._file = file
        self._links = links

    def on_leave(self, original_node, updated_node):  # type: ignore[no-untyped-def]
        if name := self._links.renames.get(original_node):
            return cst.Name(name, lpar=updated_node.lpar, rpar=updated_node.rpar)
        if isinstance(original_node, ImportNode):
            lines = self.lines_for(original_node)
            if lines != [imported.code(imported.bound) for imported in imports_of(original_node)]:
                line = cst.parse_statement("; ".join(lines) or "pass")
                return cst.FlattenSentinel(cst.ensure_type(line, cst.SimpleStatementLine).body)
        return updated_node

    def assigns(self, statement: cst.BaseStatement) -> bool:
        """Return whether an import must stay in its place, because its name has other bindings too."""
        bound = (imported.bound for node in _imports_in(statement) for imported in imports_of(node))
        return any(Symbol(name, self._file, self._file) in self._links.names for name in bound)

    def lines_for(self, node: ImportNode) -> list[str]:
        """Return the statements that replace an import in the bundle."""
        at_top = self._file.scopes.get(node) is self._file.scopes[self._file.module]
        return list(filter(None, (self._line_for(imported, at_top=at_top) for imported in imports_of(node))))

    def _line_for(self, imported: Import, *, at_top: bool) -> str | None:
        file, resolver, names = self._file, self._links.resolver, self._links.names
        own_name = names.get(Symbol(imported.bound, file, file)) if at_top else None
        if resolver.module_of(file, imported):
            source = own_name and resolver.follow(file, imported)
            return f"{own_name} = {names[source]}" if isinstance(source, Symbol) else None
        if not at_top or imported.attribute == "*" or imported.module == "__future__":
            return imported.code(imported.bound)
        name = own_name or names.get(Symbol(imported.bound, imported.target, file))
        return imported.code(name) if name else None


def _imports_in(statement: cst.BaseStatement) -> Iterator[ImportNode]:
    return (node for node in walk(statement) if isinstance(node, ImportNode))


def _in_order(main: SourceFile, links: Links) -> list[SourceFile]:
    """Sort the files by what each needs at import time. What its functions need may come later."""
    homes = {
        name: symbol.home for symbol, name in links.names.items() if isinstance(symbol.owner, SourceFile)
    }
    sorter: TopologicalSorter[SourceFile] = TopologicalSorter()
    for file in reversed(links.included):
        nodes = (node for statement in links.included[file] for node in _run_at_import(statement))
        names = map(links.renames.get, nodes)
        used = {homes[name] for name in names if name in homes}
        sorter.add(file, *(other for other in links.included if other in used and other is not file))
    try:
        order = list(sorter.static_order())
    except CycleError:
        order = list(reversed(links.included))
    return [*(file for file in order if file is not main), main]


def _run_at_import(statement: cst.BaseStatement) -> list[cst.CSTNode]:
    """Return a statement's nodes that lie outside function bodies."""
    nodes = walk(statement)
    bodies = (node.body for node in nodes if isinstance(node, cst.FunctionDef))
    deferred = {inner for body in bodies for inner in walk(body)}
    return [node for node in nodes if node not in deferred]


def _heading(file: SourceFile) -> str:
    """Return a comment that says where the code is from, with any notice of its licence."""
    comments = "\n".join(line.comment.value.lstrip("# ") for line in file.module.header if line.comment)
    notices = [text for text in (comments, file.module.get_docstring() or "") if _NOTICE.search(text)]
    lines = [f"From {file.name}.", *(line for text in notices for line in text.splitlines())]
    return "".join(f"# {line}".rstrip() + "\n" for line in lines) + "\n"


def _import_groups(imports: set[str]) -> list[str]:
    """Return the imports in isort's groups: future, standard library, and the rest."""
    groups: list[list[str]] = [[], [], []]
    for line in sorted(imports, key=lambda line: (line.startswith("from"), line)):
        package = line.split()[1].partition(".")[0]
        groups[0 if package == "__future__" else 1 if package in sys.stdlib_module_names else 2].append(line)
    return ["\n".join(group) for group in groups]
