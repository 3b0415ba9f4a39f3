"""Finds the file behind an import, if it is the user's own code and so belongs in the bundle."""

import importlib.util
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from evolve.core.errors import UsageError

_NEVER_BUNDLED = {"evolve", "numpy", "torch", "triton", *sys.stdlib_module_names}
_INSTALLED = {"site-packages", "dist-packages"}


class Finder:
    """Locates the user's modules: a module as its file, and a package as its folder.

    `home` names an installed package that counts as the user's.
    """

    def __init__(self, roots: Sequence[Path], home: str | None = None) -> None:
        self._roots = roots
        self._home = home

    def find(self, name: str, level: int = 0, importer: Path | None = None) -> Path | None:
        """Return a module's path, or None if it stays an import. `level` counts a relative import's dots."""
        parts = name.split(".") if name else []
        if level and importer:
            found: Path | None = [importer, *importer.parents][level - importer.is_dir()]
        elif (found := self._top_level(parts.pop(0))) is None:
            return None
        for part in parts:
            found = found and child(found, part)
        if found is None:
            where = f", which {file_of(importer).name} imports," if importer else ""
            raise UsageError(f"the module {'.' * level}{name}{where} has no Python source to bring along")
        return found

    def _top_level(self, name: str) -> Path | None:
        if name in _NEVER_BUNDLED:
            return None
        local = [found for root in self._roots if (found := child(root, name))]
        # As in Python, a folder with no __init__.py counts only if nothing else has its name.
        if regular := next((path for path in local if file_of(path).is_file()), None):
            return regular
        if found := installed(name):
            return found if name == self._home or _INSTALLED.isdisjoint(found.parts) else None
        return local[0] if local else None


class EvolveFinder(Finder):
    """Finds evolve's modules, and leaves every other an import."""

    def __init__(self) -> None:
        super().__init__([])

    def _top_level(self, name: str) -> Path | None:
        return Path(__file__).parents[1] if name == "evolve" else None


def installed(name: str) -> Path | None:
    """Return where Python would find a top-level module, without importing it."""
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(name):
            return Path(next(iter(spec.submodule_search_locations or []), spec.origin or "")).resolve()
    return None


def child(package: Path, name: str) -> Path | None:
    """Return the path of a package's submodule, or None if it has none of that name."""
    folder, file = package / name, package / f"{name}.py"
    if file.is_file() and not (folder / "__init__.py").is_file():
        return file
    return folder if folder.is_dir() else None


def file_of(module: Path) -> Path:
    """Return the file that holds a module's or a package's code."""
    return module / "__init__.py" if module.is_dir() else module


def top_folder(module: Path) -> Path:
    """Return the folder that holds a module's outermost package."""
    return next(folder for folder in module.parents if not (folder / "__init__.py").is_file())


def dotted_name(module: Path) -> str:
    """Return the name by which a module is imported."""
    return ".".join(module.relative_to(top_folder(module)).with_suffix("").parts)
