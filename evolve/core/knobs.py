"""Reads and sets knobs: constants with their choices, as in `BLOCK = 128  # tune: 64, 128, 256`."""

import re
from dataclasses import dataclass

from evolve.core.blocks import editable
from evolve.core.source import digest

Setting = tuple[str, ...]  # a value for each knob
_KNOB = re.compile(r"\s*(?P<name>\w+)\s*(?::[\w. ]+)?=\s*(?P<value>[^#]*?),?\s*#\s*tune:(?P<choices>.*)")
# A choice runs to the next comma that is not inside brackets or quotes.
_CHOICE = re.compile(r"""(?:\([^()]*\)|\[[^\]]*\]|"[^"]*"|'[^']*'|[^,])+""")


@dataclass(frozen=True)
class Knob:
    """One tunable constant, with the place of its value in the source."""

    name: str
    value: str
    choices: tuple[str, ...]
    line: int
    columns: tuple[int, int]


class Knobs:
    """The knobs of one source file."""

    def __init__(self, source: str) -> None:
        self._lines = source.split("\n")
        self.knobs = []
        for number, (line, is_editable) in enumerate(zip(self._lines, editable(self._lines), strict=True)):
            if is_editable and "tune:" in line and (match := _KNOB.match(line)):
                listed = (choice.strip() for choice in _CHOICE.findall(match["choices"].partition("#")[0]))
                if choices := tuple(dict.fromkeys(filter(None, listed))):
                    self.knobs.append(
                        Knob(match["name"], match["value"], choices, number, match.span("value"))
                    )

    @property
    def setting(self) -> Setting:
        """The current value of each knob."""
        return tuple(knob.value for knob in self.knobs)

    @property
    def structure(self) -> str:
        """A hash of everything but the knobs' values."""
        return digest(self.set_to(("",) * len(self.knobs)))

    def set_to(self, setting: Setting) -> str:
        """Return the source with these values for its knobs."""
        lines = list(self._lines)
        for knob, value in zip(self.knobs, setting, strict=True):
            start, end = knob.columns
            lines[knob.line] = lines[knob.line][:start] + value + lines[knob.line][end:]
        return "\n".join(lines)

    def describe(self, setting: Setting) -> str:
        """Return the knobs that another setting would change, as in `BLOCK 64 → 128`."""
        pairs = zip(self.knobs, setting, strict=True)
        return ", ".join(
            f"{knob.name} {knob.value} → {value}" for knob, value in pairs if value != knob.value
        )
