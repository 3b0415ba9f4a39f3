"""Reads the JSON in a reply: the ideas that `ideate` asked for, or a report on a kernel."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from evolve.core.records import Idea, SelfReport, Tool
from evolve.mutators.llm.reply import UnusableReply, answer_of
from evolve.utils.text import as_tag, one_line

_LONGEST_IDEA = 1500
_LONGEST_NOTE = 1500
_MOST_TAGS = 4
_OBJECT_START = re.compile(r"""\{\s*["']?(idea|text|tags|title|name|note|tool)\b""")
# It must be closed, or the repair would pass half of a sentence off as an idea.
_CLOSED_OBJECT = re.compile(r"\{(?:[^{}]|\{[^{}]*+\})*+\}")
# These bound the work for a reply of any length. Sizes are in characters.
_MOST_OBJECTS = 200
_LONGEST_OBJECT = 20_000
# Repairing is far slower than reading valid JSON, and steeply so in an object's length and brackets.
_LONGEST_REPAIRED = 2500
_MOST_BRACKETS = 20
_TOTAL_REPAIRED = 15_000


def read_ideas(reply: str, most: int) -> tuple[Idea, ...]:
    """Return up to `most` distinct ideas from a reply, or raise UnusableReply if it has none."""
    found = [idea for item in _json_objects(answer_of(reply)) if (idea := _as_idea(item))]
    if not found:
        raise UnusableReply('the reply holds no idea of the form {"idea": "...", "tags": ["..."]}')
    return tuple(dict.fromkeys(found))[:most]


def read_self_report(reply: str, attempt: str) -> SelfReport | None:
    """Return a reply's last report, or raise UnusableReply if the reply is empty or cut off."""
    for item in reversed(list(_json_objects(answer_of(reply)))):
        if isinstance(item, dict) and item.keys() & {"idea", "note", "tool"}:
            note = item.get("note")
            text = one_line(note, _LONGEST_NOTE) if isinstance(note, str) and note.strip(". \n") else None
            tool = next((tool for tool in Tool if tool == str(item.get("tool")).strip().lower()), None)
            return SelfReport(attempt, _as_idea(item), text, tool)
    return None


def _json_objects(text: str) -> Iterator[Any]:
    """Yield the objects that may be ideas. Each is read alone, so prose or a broken list does no harm."""
    repaired = 0
    for start in islice(_OBJECT_START.finditer(text), _MOST_OBJECTS):
        rest = text[start.start() : start.start() + _LONGEST_OBJECT]
        try:
            yield json.JSONDecoder(strict=False).raw_decode(rest)[0]
        except (ValueError, RecursionError):
            broken = _CLOSED_OBJECT.match(rest, endpos=min(_LONGEST_REPAIRED, _TOTAL_REPAIRED - repaired))
            if broken and sum(map(broken[0].count, "{[(")) <= _MOST_BRACKETS:
                import json_repair

                repaired += len(broken[0])
                with suppress(ValueError):
                    yield json_repair.loads(broken[0])


def _as_idea(item: Any) -> Idea | None:
    text = item.get("idea") or item.get("text") if isinstance(item, dict) else None
    if not isinstance(text, str) or not text.strip(". \n"):
        return None
    tags = item.get("tags")
    names = tags.split(",") if isinstance(tags, str) else tags if isinstance(tags, list) else []
    return clean_idea(text, [name for name in names if isinstance(name, str)])


def clean_idea(text: str, tags: Iterable[str]) -> Idea:
    """Return an idea as one line of bounded length, with a few normalised tags."""
    cleaned = map(as_tag, tags)
    printable = " ".join(text.split())[:_LONGEST_IDEA].encode(errors="replace").decode()
    return Idea(printable, tuple(dict.fromkeys(filter(None, cleaned)))[:_MOST_TAGS])
