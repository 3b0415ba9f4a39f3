"""Gathers the statements that a file needs from other modules, and gives every symbol a name of its own."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import chain, count

import libcst as cst

from evolve.bundling.effects import Effects
from evolve.bundling.finder import OwnFinder
from evolve.bundling.resolver import Resolver, Symbol
from evolve.bundling.unit import ImportNode, Unit, imports_of, walk
from evolve.bundling.writer import Links, write
from evolve.core.errors import UsageError
from evolve.core.gc_utils import gc_paused


def merge(main: str, modules: Mapping[str, str]) -> str:
    """`main`, with the whole of each module that it imports from `modules`."""
    return link(main, Resolver(None, modules), whole=True)


def carry(main: str) -> str:
    """`main`, with what it needs of evolve itself."""
    return link(main, _own_resolver())


@cache
def _own_resolver() -> Resolver:
    return Resolver(OwnFinder(), {})


@gc_paused()
def link(main: str, resolver: Resolver, *, whole: bool = False) -> str:
    """`main`, with what it needs of the user's modules. Statements keep their text and their comments."""
    unit = Unit("", main)
    linker = _Linker(resolver, whole)
    linker.take(unit, unit.statements)
    return write(unit, linker.links(unit))


class _Linker:
    def __init__(self, resolver: Resolver, whole: bool) -> None:
        self._resolver = resolver
        self._whole = whole
        self._taken: dict[Unit, set[cst.BaseStatement]] = {}
        self._effects = cache(Effects)
        self._needed: set[tuple[Symbol, Unit]] = set()
        self._uses: dict[Symbol, list[tuple[Unit, cst.CSTNode]]] = defaultdict(list)
        self._free: set[str] = set()  # built-ins, and what a star import from outside may bring

    def take(self, unit: Unit, statements: Iterable[cst.BaseStatement]) -> None:
        if unit not in self._taken:
            self._taken[unit] = set()
            effects = unit.statements if self._whole else self._effects(unit).on_libraries()
            statements = chain(statements, unit.binders["annotations"], unit.binders["*"], effects)
        for statement in statements:
            if statement not in self._taken[unit]:
                self._taken[unit].add(statement)
                self._scan(unit, statement)

    def links(self, main: Unit) -> Links:
        names = self._names(main)
        renames = {node: names[symbol] for symbol, uses in self._uses.items() for _, node in uses}
        return Links(self._resolver, self._taken, names, renames)

    def _scan(self, unit: Unit, statement: cst.BaseStatement) -> None:
        inside: set[cst.CSTNode] = set()  # the parts of a `module.name` that has been dealt with
        for node in walk(statement):
            if isinstance(node, ImportNode):
                self._scan_import(unit, node, is_guarded=not isinstance(statement, cst.SimpleStatementLine))
            elif isinstance(node, cst.Global):
                for item in node.names:
                    self._use(Symbol(item.name.value, unit, unit), unit, item.name)
            elif isinstance(node, cst.Name | cst.Attribute) and node not in inside:
                meaning = self._resolver.meaning(unit, node)
                if isinstance(meaning, Unit):
                    raise UsageError(
                        f"{unit.name} uses the module {meaning.name} as a value; import names from it"
                    )
                if meaning:
                    inside.update(walk(node))
                    self._use(meaning, unit, node)
                elif isinstance(node, cst.Name) and unit.is_global(node):
                    self._free.add(node.value)

    def _scan_import(self, unit: Unit, node: ImportNode, *, is_guarded: bool) -> None:
        if unit.scopes.get(node) is not unit.scopes[unit.module]:
            return
        for one in (one for one in imports_of(node) if one.attribute != "*"):
            needed = None
            if not self._resolver.module_of(unit, one):
                # Under `try`, whether it succeeds can matter though its name is never used.
                needed = self._resolver.lookup(unit, one.bound) if is_guarded else None
            elif one.bound in unit.defined or len(set(unit.imports[one.bound])) > 1:
                # A name with other bindings too stays the module's own, and the import becomes an assignment.
                needed = self._resolver.follow(unit, one)
            if isinstance(needed, Symbol):
                self._use(needed, unit, cst.Name(needed.name))

    def _use(self, symbol: Symbol, unit: Unit, node: cst.CSTNode) -> None:
        self._uses[symbol].append((unit, node))
        home = symbol.home
        if (symbol, home) not in self._needed:
            self._needed.add((symbol, home))
            self.take(home, [*home.binders[symbol.name], *self._effects(home).on(symbol.name)])

    def _names(self, main: Unit) -> dict[Symbol, str]:
        """The main file's symbols keep their names, then imports, then those that were needed first."""
        spelt = {
            node.value for unit in self._taken for node in walk(unit.module) if isinstance(node, cst.Name)
        }
        names: dict[Symbol, str] = {}
        for symbol in sorted(
            self._uses, key=lambda one: (one.owner is not main, isinstance(one.owner, Unit))
        ):
            names[symbol] = next(
                name
                for name in self._options(symbol, spelt)
                if name not in names.values()
                and (name not in self._free or symbol.owner in (main, name))
                and not any(unit.hides(name, node) for unit, node in self._uses[symbol])
            )
        return names

    def _options(self, symbol: Symbol, spelt: set[str]) -> Iterator[str]:
        yield symbol.name
        yield from (node.value for _, node in self._uses[symbol] if isinstance(node, cst.Name))
        stem = "".join(filter(str.isalnum, symbol.home.name.rpartition(".")[2]))
        suffixed = (f"{symbol.name}_{stem}{number or ''}" for number in count())
        yield from (name for name in suffixed if name not in spelt)
