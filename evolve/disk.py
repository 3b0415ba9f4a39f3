"""Sees a full disk coming."""

import shutil
from pathlib import Path

from evolve.errors import UsageError

_RESERVE = 8 << 20  # enough for the replies in flight, and to fold in the write-ahead log


def require_room(folder: Path) -> None:
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < _RESERVE:  # some network file systems report no size at all
        raise UsageError(
            f"the disk of {folder} is full, with {usage.free / 1e6:.1f} MB free; make room and run again"
        )
