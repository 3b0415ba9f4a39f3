"""Follows a name through the user's modules to the place that defines it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import libcst as cst

from evolve.bundling.finder import Finder, child, dotted_name, file_of
from evolve.bundling.source_file import Import, SourceFile
from evolve.core.errors import UsageError, read_text, suggest
from evolve.core.limits import FILE_BYTES


@dataclass(frozen=True)
class Symbol:
    """A global name in the bundle. Equal imports from outside the bundle are one symbol."""

    name: str
    owner: SourceFile | str  # the file that defines it, or the dotted name of what it imports
    home: SourceFile = field(compare=False)  # the file in which it was found


Resolved = Symbol | SourceFile


class Resolver:
    """Resolves names to symbols or files. `given` are modules that have no file, or go by another name."""

    def __init__(self, finder: Finder | None, given: Mapping[str, str | Path]) -> None:
        self._finder = finder
        self._files: dict[Path, SourceFile] = {}
        self._given = {
            name: SourceFile(name, source) if isinstance(source, str) else self._load(source)
            for name, source in given.items()
        }

    def resolve(self, file: SourceFile, node: cst.CSTNode) -> Resolved | None:
        """Return what a variable refers to, or an attribute of one of the user's modules."""
        if isinstance(node, cst.Attribute):
            module = self.resolve(file, node.value)
            return self.member(module, node.attr.value) if isinstance(module, SourceFile) else None
        if not isinstance(node, cst.Name):
            return None
        if file.is_global(node):
            return self.lookup(file, node.value)
        inner = file.inner_import(node)
        return self.follow(file, inner) if inner else None

    def lookup(self, file: SourceFile, name: str, visiting: tuple[SourceFile, ...] = ()) -> Resolved | None:
        """Return what a global name of a file refers to, or None if the file does not bind it."""
        imports = file.imports.get(name, [])
        if name not in file.defined and len({(imported.level, imported.target) for imported in imports}) == 1:
            return self.follow(file, imports[0], visiting) or Symbol(name, imports[0].target, file)
        if name in file.defined or imports:
            return Symbol(name, file, file)
        starred = (self.module_of(file, star) for star in reversed(file.imports.get("*", [])))
        modules = (module for module in starred if module and module not in visiting)
        return next(filter(None, (self.lookup(module, name, (*visiting, file)) for module in modules)), None)

    def follow(
        self, file: SourceFile, imported: Import, visiting: tuple[SourceFile, ...] = ()
    ) -> Resolved | None:
        """Return what an import refers to, or None if that is outside the bundle."""
        if imported.attribute is None:
            return self.module_of(file, Import(imported.target, 0, None, None))
        module = self.module_of(file, imported)
        return module and self.member(module, imported.attribute, (*visiting, file))

    def member(self, module: SourceFile, name: str, visiting: tuple[SourceFile, ...] = ()) -> Resolved:
        """Return a module's attribute or submodule. Raises UsageError if it has neither."""
        inner = child(module.path, name) if module.path else None
        # A package's `from . import part` would lead back to itself.
        is_circular = visiting.count(module) > (inner is None)
        if found := None if is_circular else self.lookup(module, name, visiting):
            return found
        if inner:
            return self._load(inner)
        hint = f"; {suggest(name, module.defined)}" if module.defined else ""
        raise UsageError(f"{module.name} has no Python definition of '{name}'{hint}")

    def module_of(self, file: SourceFile, imported: Import) -> SourceFile | None:
        """Return the file that an import reads from, or None if that is outside the bundle."""
        if not imported.level and imported.module in self._given:
            return self._given[imported.module]
        path = self._finder.find(imported.module, imported.level, file.path) if self._finder else None
        return self._load(path) if path else None

    def _load(self, path: Path) -> SourceFile:
        path = path.parent if path.name == "__init__.py" else path
        if path not in self._files:
            is_namespace_package = path.is_dir() and not file_of(path).exists()
            text = "" if is_namespace_package else read_text(file_of(path), "module", FILE_BYTES)
            self._files[path] = SourceFile(dotted_name(path), text, path)
        return self._files[path]
