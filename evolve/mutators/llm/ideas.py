"""Reads the ideas out of a reply to `ideate`."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import yaml

from evolve.core.records import Idea
from evolve.mutators.llm.reply import UnusableReply, answer_of
from evolve.utils.text import as_tag

_LONGEST_IDEA = 1500
_MOST_TAGS = 4


def read_ideas(reply: str, most: int) -> tuple[Idea, ...]:
    """Each idea is read alone, so prose, fences and a broken list around them do no harm."""
    found = [idea for item in _objects(answer_of(reply)) if (idea := _idea(item))]
    if not found:
        raise UnusableReply('the reply holds no idea of the form {"idea": "...", "tags": ["..."]}')
    return tuple(dict.fromkeys(found))[:most]


def _objects(text: str) -> Iterator[Any]:
    for start in re.finditer(r"""\{\s*["']?(idea|text|tags|title|name)\b""", text):
        rest = text[start.start() :]
        try:
            yield json.JSONDecoder(strict=False).raw_decode(rest)[0]
        except (ValueError, RecursionError):
            # YAML takes what JSON will not: single quotes, bare keys and trailing commas.
            with suppress(yaml.YAMLError, ValueError, RecursionError):
                yield yaml.safe_load(rest[: rest.find("}") + 1])


def _idea(item: Any) -> Idea | None:
    text = item.get("idea") or item.get("text") if isinstance(item, dict) else None
    if not isinstance(text, str) or not text.strip(". \n"):
        return None
    tags = item.get("tags")
    names = tags.split(",") if isinstance(tags, str) else tags if isinstance(tags, list) else []
    return clean_idea(text, names)


def clean_idea(text: str, tags: Iterable[object]) -> Idea:
    """One line of bounded length, and a few tags."""
    cleaned = (as_tag(str(name)) for name in tags)
    printable = " ".join(text.split())[:_LONGEST_IDEA].encode(errors="replace").decode()
    return Idea(printable, tuple(dict.fromkeys(filter(None, cleaned)))[:_MOST_TAGS])
