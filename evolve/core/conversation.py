"""The messages of one request to an LLM."""

from dataclasses import dataclass
from itertools import cycle
from typing import Literal

_HEADINGS = ("===== Your reply =====", "===== The next message =====")


@dataclass(frozen=True)
class Conversation:
    """Prompts and replies in turn. The first and the last are prompts."""

    messages: tuple[str, ...]
    stable: int = 0  # this many of the first characters start every prompt, so a provider may cache them

    def with_roles(self) -> list[tuple[Literal["user", "assistant"], str]]:
        """Return each message with who wrote it."""
        return [("assistant" if number % 2 else "user", text) for number, text in enumerate(self.messages)]

    def as_text(self) -> str:
        """Return it as one prompt, for a model that takes only one."""
        later = zip(cycle(_HEADINGS), self.messages[1:])
        return self.messages[0] + "".join(f"\n{heading}\n\n{text.strip()}\n" for heading, text in later)
