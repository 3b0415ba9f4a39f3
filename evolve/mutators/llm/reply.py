"""Finds the parts of a reply: edits and fenced blocks, amid prose and thinking."""

import re
import textwrap
from dataclasses import dataclass

_SEARCH = re.compile(r"\s*<{5,9} ?SEARCH\b.*")
_DIVIDER = re.compile(r"\s*={5,9}\s*")
_REPLACE = re.compile(r"\s*>{5,9} ?REPLACE\b.*")
_FENCE = re.compile(r"\s*(`{3,}|~{3,})\s*([\w+#.:/-]*)\s*")


class UnusableReply(Exception):
    """A reply holds nothing to use. The message is for a person, and for the repair prompt."""


@dataclass(frozen=True)
class Edit:
    """The lines of one SEARCH/REPLACE edit."""

    search: list[str]
    replace: list[str]


def answer_of(reply: str) -> str:
    """Return a reply without its thinking, and with Unix line ends."""
    text = re.split(r"</think(?:ing)?>", reply.replace("\r\n", "\n"))[-1]
    if re.match(r"\s*<think(ing)?>", text):
        raise UnusableReply("the reply was cut off while thinking")
    if not text.strip():
        raise UnusableReply("the reply is empty")
    return text


def edits_in(text: str) -> list[Edit]:
    """Return a reply's edits, or raise UnusableReply if one is malformed or cut off."""
    edits = []
    sides: list[list[str]] = []  # of the edit being read: none yet, its search, or both
    for line in text.split("\n"):
        if _SEARCH.fullmatch(line) and not sides:
            sides = [[]]
        elif _DIVIDER.fullmatch(line) and len(sides) == 1:
            sides.append([])
        elif _REPLACE.fullmatch(line) and len(sides) == 2:
            edits.append(Edit(*sides))
            sides = []
        elif _SEARCH.fullmatch(line) or _REPLACE.fullmatch(line):
            raise UnusableReply(
                f"edit {len(edits) + 1} is malformed: it needs SEARCH, ======= and REPLACE, in that order"
            )
        elif sides and not _FENCE.fullmatch(line):
            sides[-1].append(line)
    last = text.rstrip().rpartition("\n")[2].strip()
    if sides or (edits and last and "<<<<<<< SEARCH".startswith(last)):
        raise UnusableReply(f"the reply is cut off: edit {len(edits) + 1} has no >>>>>>> REPLACE line")
    return edits


def fenced_blocks(text: str) -> list[str]:
    """Return a reply's code blocks, or raise UnusableReply if the last is cut off."""
    blocks: list[str] = []
    lines: list[str] = []
    opening = ""
    for line in text.split("\n"):
        fence = _FENCE.fullmatch(line)
        if fence and not opening:
            opening, lines = fence[1], []
        elif fence and fence[1].startswith(opening) and not fence[2]:
            blocks.append(textwrap.dedent("\n".join(lines)) + "\n")
            opening = ""
        elif opening:
            lines.append(line)
    if opening and any(line.strip() for line in lines):
        raise UnusableReply("the reply is cut off: its last code block is never closed")
    return blocks
