"""Gathers the statements that a file needs from other modules, and gives every symbol a name of its own."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import chain, count

import libcst as cst

from evolve.bundling.effects import Effects
from evolve.bundling.finder import EvolveFinder
from evolve.bundling.resolver import Resolver, Symbol
from evolve.bundling.source_file import ImportNode, SourceFile, imports_of, walk
from evolve.bundling.writer import Links, write
from evolve.core.errors import UsageError
from evolve.core.gc_utils import gc_paused


def merge(main: str, modules: Mapping[str, str]) -> str:
    """Return `main` with the whole of each module that it imports from `modules`."""
    return link(main, Resolver(None, modules), whole=True)


def carry(main: str) -> str:
    """Return `main` with the parts of evolve that it needs, so that it runs without evolve."""
    return link(main, _evolve_resolver())


@cache
def _evolve_resolver() -> Resolver:
    return Resolver(EvolveFinder(), {})


@gc_paused()
def link(main: str, resolver: Resolver, *, whole: bool = False) -> str:
    """Return `main` with what it needs of the user's modules. Statements keep their text and comments."""
    file = SourceFile("", main)
    linker = _Linker(resolver, whole)
    linker.include(file, file.statements)
    return write(file, linker.links(file))


class _Linker:
    """Collects the statements of a bundle, and the uses of each symbol."""

    def __init__(self, resolver: Resolver, whole: bool) -> None:
        self._resolver = resolver
        self._whole = whole
        self._included: dict[SourceFile, set[cst.BaseStatement]] = {}
        self._effects = cache(Effects)
        self._needed: set[tuple[Symbol, SourceFile]] = set()
        self._uses: dict[Symbol, list[tuple[SourceFile, cst.CSTNode]]] = defaultdict(list)
        self._free: set[str] = set()  # built-ins, and what a star import from outside may bring

    def include(self, file: SourceFile, statements: Iterable[cst.BaseStatement]) -> None:
        """Add statements to the bundle, with all that they need."""
        if file not in self._included:
            self._included[file] = set()
            effects = file.statements if self._whole else self._effects(file).on_libraries()
            statements = chain(statements, file.binders["annotations"], file.binders["*"], effects)
        for statement in statements:
            if statement not in self._included[file]:
                self._included[file].add(statement)
                self._scan(file, statement)

    def links(self, main: SourceFile) -> Links:
        """Return what was collected, with a unique name for each symbol."""
        names = self._names(main)
        renames = {node: names[symbol] for symbol, uses in self._uses.items() for _, node in uses}
        return Links(self._resolver, self._included, names, renames)

    def _scan(self, file: SourceFile, statement: cst.BaseStatement) -> None:
        inside: set[cst.CSTNode] = set()  # the parts of a `module.name` that has been dealt with
        for node in walk(statement):
            if isinstance(node, ImportNode):
                self._scan_import(file, node, is_guarded=not isinstance(statement, cst.SimpleStatementLine))
            elif isinstance(node, cst.Global):
                for item in node.names:
                    self._use(Symbol(item.name.value, file, file), file, item.name)
            elif isinstance(node, cst.Name | cst.Attribute) and node not in inside:
                resolved = self._resolver.resolve(file, node)
                if isinstance(resolved, SourceFile):
                    raise UsageError(
                        f"{file.name} uses the module {resolved.name} as a value; import names from it"
                    )
                if resolved:
                    inside.update(walk(node))
                    self._use(resolved, file, node)
                elif isinstance(node, cst.Name) and file.is_global(node):
                    self._free.add(node.value)

    def _scan_import(self, file: SourceFile, node: ImportNode, *, is_guarded: bool) -> None:
        if file.scopes.get(node) is not file.scopes[file.module]:
            return
        for imported in (imported for imported in imports_of(node) if imported.attribute != "*"):
            needed = None
            if not self._resolver.module_of(file, imported):
                # Under `try`, whether it succeeds can matter though its name is never used.
                needed = self._resolver.lookup(file, imported.bound) if is_guarded else None
            elif imported.bound in file.defined or len(set(file.imports[imported.bound])) > 1:
                # A name with other bindings too stays the module's own, and the import becomes an assignment.
                needed = self._resolver.follow(file, imported)
            if isinstance(needed, Symbol):
                self._use(needed, file, cst.Name(needed.name))

    def _use(self, symbol: Symbol, file: SourceFile, node: cst.CSTNode) -> None:
        self._uses[symbol].append((file, node))
        home = symbol.home
        if (symbol, home) not in self._needed:
            self._needed.add((symbol, home))
            self.include(home, [*home.binders[symbol.name], *self._effects(home).on_name(symbol.name)])

    def _names(self, main: SourceFile) -> dict[Symbol, str]:
        """Name each symbol. In a clash the main file's symbols win, then imports, then the first needed."""
        existing_names = {
            node.value for file in self._included for node in walk(file.module) if isinstance(node, cst.Name)
        }
        names: dict[Symbol, str] = {}
        for symbol in sorted(
            self._uses, key=lambda symbol: (symbol.owner is not main, isinstance(symbol.owner, SourceFile))
        ):
            names[symbol] = next(
                name
                for name in self._name_options(symbol, existing_names)
                if name not in names.values()
                and (name not in self._free or symbol.owner in (main, name))
                and not any(file.hides(name, node) for file, node in self._uses[symbol])
            )
        return names

    def _name_options(self, symbol: Symbol, existing_names: set[str]) -> Iterator[str]:
        """Yield the names that a symbol could have, best first."""
        yield symbol.name
        yield from (node.value for _, node in self._uses[symbol] if isinstance(node, cst.Name))
        stem = "".join(filter(str.isalnum, symbol.home.name.rpartition(".")[2]))
        suffixed = (f"{symbol.name}_{stem}{number or ''}" for number in count())
        yield from (name for name in suffixed if name not in existing_names)
