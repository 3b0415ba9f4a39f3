"""Reads and writes records as JSON files, with a format version."""

from pathlib import Path
from typing import TypeVar

import msgspec

from evolve.core.errors import UsageError, read_text
from evolve.core.limits import FILE_BYTES
from evolve.utils.files import write_atomically

Document = TypeVar("Document")
_VERSION = 1


class _Versioned(msgspec.Struct):
    """The part of a document that is read first, to refuse a newer format."""

    version: int


def write(path: Path, document: object) -> None:
    """Write a record as JSON, atomically."""
    data = msgspec.json.encode({"version": _VERSION, **msgspec.to_builtins(document)})
    write_atomically(path, [msgspec.json.format(data, indent=1).decode(), "\n"])


def read(path: Path, kind: type[Document]) -> Document:
    """Return the record in a JSON file, or raise UsageError if it is damaged or too new."""
    text = read_text(path, "file", FILE_BYTES)
    try:
        if msgspec.json.decode(text, type=_Versioned).version > _VERSION:
            raise UsageError(f"{path} was written by a newer evolve; upgrade to read it")
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise UsageError(f"{path} is damaged, or is not evolve's: {error}") from None
