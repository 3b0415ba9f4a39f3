"""Writes files atomically, and checks for a full disk."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from evolve.core.errors import UsageError

_RESERVE_BYTES = 8 << 20  # enough for the replies in flight


def is_stream(path: Path) -> bool:
    """Return whether a path is a pipe, a device or anything else that is not a plain file."""
    return path.parent == Path("/dev") or (path.exists() and not path.is_file())


def refuse_campaign_file(path: Path) -> None:
    """Raise UsageError if an output would take the place of a campaign's database."""
    if path.resolve().name.startswith("campaign.db"):
        raise UsageError(f"{path} is the name of a campaign's own file; choose another")


def write_atomically(path: Path, parts: Iterable[str]) -> None:
    """Write a file whole or not at all. A pipe or a device, such as /dev/stdout, is written to directly."""
    refuse_campaign_file(path)
    is_special = is_stream(path)
    draft = path if is_special else path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("a" if is_special else "w", encoding="utf-8", errors="replace", newline="") as file:
            file.writelines(parts)
        if not is_special:
            draft.replace(path)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if not is_special:
            with suppress(OSError):
                draft.unlink()


def require_disk_space(folder: Path) -> None:
    """Raise UsageError if a folder's disk is nearly full."""
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < _RESERVE_BYTES:  # some network file systems report no size at all
        raise UsageError(
            f"the disk of {folder} is full, with {usage.free / 1e6:.1f} MB free; make room and run again"
        )
