"""Finds the C++ compiler, and the folder in which builds are cached."""

import hashlib
import os
import shlex
import shutil
from pathlib import Path


class BuildError(Exception):
    """The source did not build. The message is the compiler's."""


def cpp_compiler() -> list[str]:
    """Return the command of the C++ compiler: $CXX, or else the first of g++, c++ and clang++."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX names '{chosen[0]}', which does not exist" if chosen else "none is on the PATH"
    raise BuildError(f"no C++ compiler: {missing}; install g++, or set CXX to a compiler")


def build_folder(*inputs: str) -> Path:
    """Return the cache folder for one source and toolchain, and create it if need be."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "evolve" / hashlib.sha256("\0".join(inputs).encode()).hexdigest()[:24]
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def macros(defines: dict[str, object]) -> list[str]:
    """Return the compiler flags that define these macros."""
    return [f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in defines.items()]
