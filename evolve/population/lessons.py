"""Counts the build and API mistakes that replies make, so that prompts can warn of those that recur."""

import re
from collections.abc import Mapping

from evolve.utils.text import first_compiler_error, one_line

_LONGEST = 240
_MOST_KEPT = 200
_MOST_SHOWN = 8
_PLACE = re.compile(r"^.*?line \d+ \(`.*?`\): ")
_NUMBER = re.compile(r"\b\d+\b")


class Lessons:
    """Error messages with their counts. Those that differ only in their numbers are one."""

    def __init__(self) -> None:
        self._counts: dict[str, tuple[str, int]] = {}  # the first example and the count, least recent first

    def learn(self, reason: str) -> None:
        """Count a failure by its first compiler error, or else by its last line, as Python's and Triton's."""
        lines = reason.strip().splitlines() or [""]
        self.inherit({one_line(first_compiler_error(reason) or _PLACE.sub("", lines[-1]), _LONGEST): 1})

    def inherit(self, counts: Mapping[str, int]) -> None:
        """Add counts of messages, such as an older campaign's."""
        for message, count in counts.items():
            example, earlier = self._counts.pop(kind := _NUMBER.sub("", message), (message, 0))
            self._counts[kind] = example, earlier + count
            if len(self._counts) > _MOST_KEPT:
                del self._counts[min(self._counts, key=lambda kind: self._counts[kind][1])]

    def counts(self) -> dict[str, int]:
        """Return every message with its count."""
        return dict(self._counts.values())

    def recurring(self) -> list[tuple[str, int]]:
        """Return the most frequent of the messages that came more than once, with their counts."""
        repeated = [lesson for lesson in self._counts.values() if lesson[1] > 1]
        return sorted(repeated, key=lambda lesson: -lesson[1])[:_MOST_SHOWN]
