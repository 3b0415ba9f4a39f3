"""Finds an edit's SEARCH in a file, fast enough for thousands of edits to a long one."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice


class EditedFile:
    """A file's lines, with an index that is kept up to date as edits apply."""

    def __init__(self, source: str) -> None:
        self.lines = source.replace("\r\n", "\n").split("\n")
        self._stripped = [line.strip() for line in self.lines]
        self._counts = Counter(self._stripped)

    def find(self, search: list[str]) -> list[tuple[int, int]]:
        """Return the ranges of lines that match.

        Blank lines are ignored, and so is indentation unless some range matches exactly.
        """
        wanted = [line for line in search if line.strip()]
        matches = list(self._matches([line.strip() for line in wanted]))
        exact = [
            numbers
            for numbers in matches
            if [self.lines[number].rstrip() for number in numbers] == [line.rstrip() for line in wanted]
        ]
        return [(numbers[0], numbers[-1] + 1) for numbers in exact or matches]

    def replace(self, start: int, end: int, lines: list[str]) -> None:
        """Replace a range of lines."""
        stripped = [line.strip() for line in lines]
        self._counts.subtract(self._stripped[start:end])
        self._counts.update(stripped)
        self.lines[start:end], self._stripped[start:end] = lines, stripped

    def _matches(self, wanted: list[str]) -> Iterator[list[int]]:
        """Yield the line numbers of each match, looking only around the rarest of its lines."""
        offset, rarest = min(enumerate(wanted), key=lambda pair: self._counts[pair[1]])
        at = -1
        for _ in range(self._counts[rarest]):
            at = self._stripped.index(rarest, at + 1)
            before = self._non_blank(range(at - 1, -1, -1), offset)
            numbers = before[::-1] + self._non_blank(range(at, len(self.lines)), len(wanted) - offset)
            if [self._stripped[number] for number in numbers] == wanted:
                yield numbers

    def _non_blank(self, numbers: range, count: int) -> list[int]:
        """Return the first few of these lines that are not blank."""
        return list(islice(filter(self._stripped.__getitem__, numbers), count))
