"""Landlock: limits files and signals, and hides other processes' memory and environment."""

import os
import struct
from collections.abc import Iterable
from pathlib import Path

from evolve.fitness.confinement.libc import syscall

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE, _IOCTL_DEV = 1, 2, 4, 8, 1 << 14, 1 << 15
_OF_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV
_RIGHTS_BY_VERSION = {1: 13, 2: 14, 3: 15, 4: 15}  # how many kinds of access it knows; 16 from then on
_SCOPE_SOCKETS_AND_SIGNALS = 3


def version() -> int:
    """Return the version of Landlock that the Linux kernel has, or 0 if it has none."""
    try:
        return syscall(_CREATE_RULESET, 0, 0, 1)
    except OSError:
        return 0


def restrict(readable: Iterable[Path], devices: Iterable[Path], scratch: Path) -> None:
    """Allow this process only to read `readable`, to use `devices`, and to do anything in `scratch`."""
    everything = (1 << _RIGHTS_BY_VERSION.get(version(), 16)) - 1
    attributes = struct.pack("QQQ", everything, 0, _SCOPE_SOCKETS_AND_SIGNALS if version() >= 6 else 0)
    ruleset = syscall(_CREATE_RULESET, attributes, len(attributes), 0)
    for path in readable:
        _allow(ruleset, path, _EXECUTE | _READ_FILE | _READ_DIR)
    for path in devices:
        _allow(ruleset, path, everything & (_OF_FILES | _READ_DIR))
    _allow(ruleset, scratch, everything)
    syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _allow(ruleset: int, path: Path, rights: int) -> None:
    try:
        descriptor = os.open(path, os.O_PATH)
    except OSError:
        return
    syscall(
        _ADD_RULE,
        ruleset,
        1,
        struct.pack("=Qi", rights if path.is_dir() else rights & _OF_FILES, descriptor),
        0,
    )
    # A rule is tied to an inode, and /proc makes new ones for whatever nobody holds open.
    if not path.is_relative_to("/proc"):
        os.close(descriptor)
