"""Loads a user's own Python functions, which the settings name as module:name."""

import importlib
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from evolve.core.errors import UsageError


class Plugins:
    """Imports plug-ins from beside the settings file, then the working folder, then Python's path."""

    def __init__(self, base: Path | None = None) -> None:
        self._folders = [str(folder.resolve()) for folder in (base, Path()) if folder]

    def load(self, reference: str) -> Callable[..., Any]:
        """Return the function that module:name refers to, or raise UsageError."""
        module, _, name = reference.partition(":")
        if module not in sys.modules:
            self._import(module, reference)
        found = getattr(sys.modules[module], name, None)
        if not callable(found):
            raise UsageError(f"the plug-in {reference}: the module {module} has no function '{name}'")
        return found  # type: ignore[no-any-return]

    def _import(self, module: str, reference: str) -> None:
        sys.path[:0] = self._folders
        try:
            with blamed_on(reference):
                importlib.invalidate_caches()
                importlib.import_module(module)
        finally:
            for folder in self._folders:
                sys.path.remove(folder)


@contextmanager
def blamed_on(reference: str) -> Iterator[None]:
    """Turn whatever a plug-in raises into a UsageError, with the line that raised it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == reference.partition(":")[0]:
            raise UsageError(
                f"the plug-in {reference} is not beside the settings, in the working folder or on PYTHONPATH"
            ) from None
        file = sys.modules.get(reference.partition(":")[0])
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename == getattr(file, "__file__", None)]
        frame = (own or frames)[-1]
        where = f" at {Path(frame.filename).name}, line {frame.lineno}" if own or not file else ""
        raise UsageError(f"the plug-in {reference} raised {type(error).__name__}{where}: {error}") from error
