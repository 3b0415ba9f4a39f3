"""Sorts the errors of PyTorch, CUDA and Triton into kinds, where they are caught."""

import re

from evolve.backends import BACKENDS
from evolve.core.records import FailureKind
from evolve.problems import user_code

_BUILD_ERRORS = {name for backend in BACKENDS.values() for name in backend.build_errors}
# PyTorch raises a plain RuntimeError on the CPU, and so do CUDA's libraries.
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory")


def kind_of(error: BaseException) -> FailureKind:
    """Return the kind of failure that an exception stands for."""
    causes = user_code.causes(error)
    if any(isinstance(cause, MemoryError) or _OUT_OF_MEMORY.search(str(cause)) for cause in causes):
        return FailureKind.OUT_OF_MEMORY
    return FailureKind.INTERPRETER if "InterpreterError" in _class_names(error) else FailureKind.ERROR


def kind_of_crash(stderr: str) -> FailureKind:
    """Return the kind of failure of a process that died with this output."""
    return FailureKind.OUT_OF_MEMORY if _OUT_OF_MEMORY.search(stderr) else FailureKind.CRASH


def is_build_error(error: BaseException) -> bool:
    """Return whether an exception comes from a compiler."""
    return bool(_BUILD_ERRORS & _class_names(error))


def _class_names(error: BaseException) -> set[str]:
    """Return the names of the classes of an error and its causes. Names spare importing each compiler."""
    return {base.__name__ for cause in user_code.causes(error) for base in type(cause).__mro__}
