"""Builds C++ for the CPU, with OpenMP and the host's vector instructions."""

import ctypes
import os
import platform
import subprocess
from collections.abc import Callable
from pathlib import Path

from evolve.native._parameters import BuiltProgram
from evolve.native._signature import Signature
from evolve.native._toolchain import BuildError, build_folder, cpp_compiler, macros

_FLAGS = ("-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-std=c++17")
# The command that builds each library which has been loaded. Its source lies beside it.
commands: dict[Path, list[str]] = {}


class Library:
    """A built C++ source. Each of its `extern "C" void` functions is an attribute."""

    def __init__(self, program: BuiltProgram, path: Path) -> None:
        self._program = program
        self._library = ctypes.CDLL(str(path))

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_"):
            raise AttributeError(name)
        signature = Signature(name, self._program.parameters(name), "cpu")
        try:
            function = self._library[name]
        except AttributeError:
            raise BuildError(f'{name} must be declared `extern "C"`') from None

        def call(*arguments: object) -> None:
            function(*signature.convert(arguments))

        setattr(self, name, call)
        return call


def cpp(source: str, **defines: object) -> Library:
    """Build C++ source. Keyword arguments become macros, which is how knobs reach it."""
    command = [*cpp_compiler(), *_FLAGS, *macros(defines), "-shared", "-fPIC"]
    program = BuiltProgram(source, lambda text: _shared_library(text, command).read_bytes())
    path = _shared_library(program.built_source, command)
    commands[path] = command
    return Library(program, path)


def _shared_library(source: str, command: list[str]) -> Path:
    """Return the path of the built source, which is compiled unless the cache has it."""
    # -march=native ties the result to this machine, and a home folder may serve several.
    library = build_folder(source, platform.node(), *command) / "kernel.so"
    if not library.exists():
        draft = library.with_suffix(f".{os.getpid()}")
        draft.write_text(source)
        draft.replace(library.with_suffix(".cpp"))  # another process may be compiling the same file
        command = [*command, "kernel.cpp", "-o", draft.name]
        build = subprocess.run(command, cwd=library.parent, capture_output=True, text=True, errors="replace")
        if build.returncode:
            raise BuildError(build.stderr.strip())
        draft.replace(library)
    return library
