"""Follows a name through the user's modules to the place that defines it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import libcst as cst

from evolve.bundling.finder import Finder, child, dotted_name, file_of
from evolve.bundling.unit import Import, Unit
from evolve.core.errors import UsageError, read_text, suggest
from evolve.core.limits import FILE_BYTES


@dataclass(frozen=True)
class Symbol:
    """A name of the bundle. Imports of the same outside thing under the same name are one symbol."""

    name: str
    owner: Unit | str  # the module that defines it, or the outside thing that it stands for
    home: Unit = field(compare=False)  # where it was met


Meaning = Symbol | Unit


class Resolver:
    """`given` are modules that have no file, or are known by another name."""

    def __init__(self, finder: Finder | None, given: Mapping[str, str | Path]) -> None:
        self._finder = finder
        self._units: dict[Path, Unit] = {}
        self._given = {
            name: Unit(name, one) if isinstance(one, str) else self._unit(one) for name, one in given.items()
        }

    def meaning(self, unit: Unit, node: cst.CSTNode) -> Meaning | None:
        """Of a variable, or of an attribute of one of the user's modules."""
        if isinstance(node, cst.Attribute):
            module = self.meaning(unit, node.value)
            return self.member(module, node.attr.value) if isinstance(module, Unit) else None
        if not isinstance(node, cst.Name):
            return None
        if unit.is_global(node):
            return self.lookup(unit, node.value)
        inner = unit.inner_import(node)
        return self.follow(unit, inner) if inner else None

    def lookup(self, unit: Unit, name: str, visiting: tuple[Unit, ...] = ()) -> Meaning | None:
        """None if the module does not bind it."""
        imports = unit.imports.get(name, [])
        if name not in unit.defined and len({(one.level, one.target) for one in imports}) == 1:
            return self.follow(unit, imports[0], visiting) or Symbol(name, imports[0].target, unit)
        if name in unit.defined or imports:
            return Symbol(name, unit, unit)
        starred = (self.module_of(unit, star) for star in reversed(unit.imports.get("*", [])))
        found = (self.lookup(one, name, (*visiting, unit)) for one in starred if one and one not in visiting)
        return next(filter(None, found), None)

    def follow(self, unit: Unit, one: Import, visiting: tuple[Unit, ...] = ()) -> Meaning | None:
        """None if it comes from outside."""
        if one.attribute is None:
            return self.module_of(unit, Import(one.target, 0, None, None))
        module = self.module_of(unit, one)
        return module and self.member(module, one.attribute, (*visiting, unit))

    def member(self, module: Unit, name: str, visiting: tuple[Unit, ...] = ()) -> Meaning:
        inner = child(module.path, name) if module.path else None
        # A package's `from . import part` would lead back to itself.
        is_circular = visiting.count(module) > (inner is None)
        if found := None if is_circular else self.lookup(module, name, visiting):
            return found
        if inner:
            return self._unit(inner)
        hint = f"; {suggest(name, module.defined)}" if module.defined else ""
        raise UsageError(f"{module.name} has no Python definition of '{name}'{hint}")

    def module_of(self, unit: Unit, one: Import) -> Unit | None:
        if not one.level and one.module in self._given:
            return self._given[one.module]
        path = self._finder.find(one.module, one.level, unit.path) if self._finder else None
        return self._unit(path) if path else None

    def _unit(self, path: Path) -> Unit:
        path = path.parent if path.name == "__init__.py" else path
        if path not in self._units:
            text = (
                ""
                if path.is_dir() and not file_of(path).exists()
                else read_text(file_of(path), "module", FILE_BYTES)
            )
            self._units[path] = Unit(dotted_name(path), text, path)
        return self._units[path]
