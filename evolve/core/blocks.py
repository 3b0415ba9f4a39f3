"""Evolve blocks: where a file has them, the lines outside never change."""

import re

_MARKER = re.compile(r"\s*(?:#|//)\s*EVOLVE-BLOCK-(START|END)\b")


def editable(lines: list[str]) -> list[bool]:
    """For each line, whether it may change."""
    markers = [_MARKER.match(line) for line in lines]
    inside = not any(markers)
    flags = []
    for marker in markers:
        inside = marker[1] == "START" if marker else inside
        flags.append(inside and not marker)
    return flags


def fixed_lines(source: str) -> list[str]:
    """The lines that may not change, up to blank lines and trailing space."""
    lines = source.split("\n")
    return [
        line.rstrip() for line, free in zip(lines, editable(lines), strict=True) if not free and line.strip()
    ]
