"""Finds a file's evolve blocks. Where it has any, the lines outside them never change."""

import re

_MARKER = re.compile(r"\s*(?:#|//)\s*EVOLVE-BLOCK-(START|END)\b")


def editable(lines: list[str]) -> list[bool]:
    """Return whether each line may change."""
    markers = [_MARKER.match(line) if "EVOLVE" in line else None for line in lines]  # `in` is far faster
    inside = not any(markers)
    flags = []
    for marker in markers:
        inside = marker[1] == "START" if marker else inside
        flags.append(inside and not marker)
    return flags


def fixed_lines(source: str) -> list[str]:
    """Return the lines that may not change, without blank lines and trailing space."""
    lines = source.split("\n")
    return [
        line.rstrip()
        for line, is_editable in zip(lines, editable(lines), strict=True)
        if not is_editable and line.strip()
    ]
