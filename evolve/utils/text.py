"""Cleans untrusted text from an LLM or a kernel, so that it cannot control a terminal that shows it."""

import re

# Beside the control characters: those that reorder text, and halves of surrogate pairs.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# As GCC, Clang, NVRTC and ptxas print it: after a place such as `a.cpp:3:5:`, `a.cu(3):` or `line 3;`.
_COMPILER_ERROR = re.compile(r"(?:\d\)?[:;]|ptxas) (?:fatal |catastrophic )?(error\b.*)")


def printable(text: str) -> str:
    """Return a text without its control characters."""
    return _UNPRINTABLE.sub("", text)


def one_line(text: str, most: int | None = None) -> str:
    """Return a text as one printable line, cut to at most `most` characters."""
    line = printable(" ".join(text.split()))
    return line if most is None or len(line) <= most else f"{line[: most - 1].rstrip()}…"


def as_tag(name: str) -> str:
    """Return a name as a tag, in the form memory-access."""
    return "-".join(re.findall(r"[^\W_]+", name.lower()))[:40]


def first_compiler_error(reason: str) -> str | None:
    """Return the first error in a compiler's output, without its place."""
    return error[1] if (error := _COMPILER_ERROR.search(reason)) else None


def summarise_failure(reason: str, most: int) -> str:
    """Return a failure as one short line. Of a compiler's output, only the first error is kept."""
    if error := first_compiler_error(reason):
        reason = f"{reason.partition(':')[0]}: {error}"
    return one_line(reason, most)
