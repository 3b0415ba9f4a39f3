"""The errors that users are meant to see, with helpers that word them and that read a user's file."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Literal

from evolve.core.limits import SOURCE_BYTES, excess

Cause = Literal["void", "too large", "failing", "no seed"]


class UsageError(Exception):
    """Unusable input or settings. The message names the cause, and is all that a user needs."""


class ProblemUnusable(UsageError):
    """A problem cannot be run. The fault is that problem's alone, so a run over many goes on."""

    def __init__(self, message: str, cause: Cause = "failing") -> None:
        super().__init__(message)
        self.cause = cause


class JudgeFailed(UsageError):
    """A judge has failed repeatedly on the same piece of work."""


class RunInProgress(UsageError):
    """Another process is running the campaign."""


class DeviceBusy(UsageError):
    """Another program is using the GPU."""


def damaged(what: object, detail: str) -> UsageError:
    """Return the error for a stored file that is corrupt."""
    return UsageError(f"{what} is damaged: {detail}; restore it from a copy")


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return advice that names the nearest choice, or all of them if none is near."""
    options = sorted(choices)
    if near := get_close_matches(word, options, n=1):
        return f"did you mean '{near[0]}'?"
    return f"choose from {', '.join(options)}"


def read_text(path: Path, what: str, limit: int = SOURCE_BYTES) -> str:
    """Read a user's text file, keeping its line ends and dropping a byte order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
        if too_large := excess(data, limit):
            raise UsageError(f"the {what} {path} {too_large}")
        return data.decode("utf-8-sig")
    except FileNotFoundError:
        raise UsageError(f"the {what} {path} does not exist") from None
    except OSError as error:
        raise UsageError(f"cannot read the {what} {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"the {what} {path} is not UTF-8 text (line {line}); save it as UTF-8") from None
