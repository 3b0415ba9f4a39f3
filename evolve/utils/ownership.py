"""Tells a file that evolve wrote, and nobody has changed, from one that may be a user's only copy.

A file that can hold a comment starts with a checksum of the rest, and so is recognised on any machine.
For tables and JSON, the checksum is kept in the user's cache.
"""

import hashlib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from evolve.core.errors import UsageError
from evolve.utils.files import is_stream, refuse_campaign_file, write_atomically

_NOTICE = "Written by evolve, which replaces this file only while it is unchanged: {}"
_COMMENTS = {".py": "# {}\n", ".html": "<!-- {} -->\n", ".md": "<!-- {} -->\n"}
_SEAL = re.compile(rb"(?:# |<!-- )" + re.escape(_NOTICE.format("")).encode() + rb"(\w+)(?: -->)?\n")
_FRONT_MATTER = re.compile(r"---\n.*?\n---\n", re.DOTALL)  # a model card must start with it


def sealed(text: str, suffix: str) -> str:
    """Return a file's text with a comment that holds its checksum, if such a file can have comments."""
    if suffix not in _COMMENTS:
        return text
    start = front.end() if (front := _FRONT_MATTER.match(text)) else 0
    checksum = _checksum(text.encode(errors="replace").replace(b"\r\n", b"\n"))
    return text[:start] + _COMMENTS[suffix].format(_NOTICE.format(checksum)) + text[start:]


def is_replaceable(path: Path) -> bool:
    """Return whether nothing of a user's would be lost by writing there."""
    try:
        if is_stream(path) or not path.exists() or not path.stat().st_size or _receipt(path).exists():
            return True
        data = path.read_bytes().replace(b"\r\n", b"\n")  # git may have changed its line ends
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    seal = _SEAL.search(data)
    return bool(seal and seal[1].decode() == _checksum(data[: seal.start()] + data[seal.end() :]))


def require_replaceable(*paths: Path) -> None:
    """Raise UsageError if writing to any of these paths could lose something of a user's."""
    for path in paths:
        refuse_campaign_file(path)
        if not is_replaceable(path):
            raise UsageError(
                f"{path} exists, and is not as evolve wrote it, so it is not overwritten; "
                "move it away, or choose another path"
            )


def write_own(path: Path, parts: Iterable[str]) -> None:
    """Write a file that a later call may replace. Text that is not `sealed` gets a receipt in the cache."""
    require_replaceable(path)
    write_atomically(path, parts)
    if not is_replaceable(path):
        with suppress(OSError):  # with no receipt, the file is only safer
            (receipt := _receipt(path)).parent.mkdir(parents=True, exist_ok=True)
            receipt.touch()


def _receipt(path: Path) -> Path:
    with path.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "evolve", "written", checksum)


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
