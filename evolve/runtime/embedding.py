"""Imports the files that an export holds as text."""

import linecache
import sys
from functools import cached_property
from types import ModuleType


class Embedded:
    """A module's source. It runs on first use, so a kernel that cannot be built does not stop the import."""

    def __init__(self, name: str, text: str, **given: object) -> None:
        self.text = text
        self._name = name
        self._given = given

    @cached_property
    def module(self) -> ModuleType:
        file = f"<{self._name}>.py"
        # Triton reads a kernel's source back, and so do tracebacks.
        linecache.cache[file] = (len(self.text), None, self.text.splitlines(keepends=True), file)
        module = sys.modules[self._name] = ModuleType(self._name)
        vars(module).update(self._given, __file__=file)
        exec(compile(self.text, file, "exec", dont_inherit=True), vars(module))
        return module
