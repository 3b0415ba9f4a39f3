"""System calls that Python does not wrap."""

import ctypes
import os

system = ctypes.CDLL(None, use_errno=True)


def syscall(*arguments: object) -> int:
    return _checked(
        system.syscall(*(ctypes.c_long(one) if isinstance(one, int) else one for one in arguments))
    )


def prctl(option: int, *values: int) -> int:
    return _checked(system.prctl(option, *map(ctypes.c_ulong, (*values, 0, 0, 0, 0)[:4])))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
