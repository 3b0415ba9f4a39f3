"""System calls that Python does not wrap."""

import ctypes
import os

system = ctypes.CDLL(None, use_errno=True)


def syscall(*arguments: object) -> int:
    """Make a system call by its number. Raise OSError if it fails."""
    return _checked(
        system.syscall(*(ctypes.c_long(value) if isinstance(value, int) else value for value in arguments))
    )


def prctl(option: int, *values: int) -> int:
    """Call prctl(2). Raise OSError if it fails."""
    return _checked(system.prctl(option, *map(ctypes.c_ulong, (*values, 0, 0, 0, 0)[:4])))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
