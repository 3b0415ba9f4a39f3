"""Keeps a copy of the best kernel in the campaign's folder, and never replaces one that was edited."""

import logging
from contextlib import suppress
from itertools import count
from pathlib import Path

from evolve.campaign.state import CampaignState
from evolve.core.errors import UsageError, read_text
from evolve.core.limits import FILE_BYTES
from evolve.core.source import fingerprint
from evolve.utils.files import write_atomically

WINNER_FILE = "best.py"
HEADER = (
    "# The campaign's best kernel, as it was judged. It is unguarded: at other shapes, strides or dtypes,\n"
    "# in training, or once its weights change, it may be silently wrong. To ship it, use `evolve export`.\n"
)
_log = logging.getLogger("evolve")


class WinnerFile:
    """The file best.py."""

    def __init__(self, state: CampaignState) -> None:
        self.path = state.store.folder / WINNER_FILE
        self._state = state

    def write(self, candidate: str) -> None:
        """Write a kernel to best.py, or if that has been edited, to best_2.py and so on."""
        names = (WINNER_FILE if number == 1 else f"best_{number}.py" for number in count(1))
        path = next(filter(self._is_replaceable, map(self.path.with_name, names)))
        if path not in (self.path, self.path.with_name(WINNER_FILE)):
            _log.warning(f"{self.path} has been edited, so it stays, and the best kernel goes to {path}.")
        write_atomically(path, [HEADER, self._state.source_of(candidate)])
        self.path = path

    def remove(self) -> None:
        """Delete the file, unless it has been edited."""
        if self._is_replaceable(self.path):
            self.path.unlink(missing_ok=True)

    def _is_replaceable(self, path: Path) -> bool:
        """Return whether a path is free, or holds one of the campaign's kernels unchanged."""
        with suppress(UsageError, SyntaxError, ValueError):
            source = read_text(path, "file", FILE_BYTES).removeprefix(HEADER)
            candidate = fingerprint(source)
            return candidate in self._state.history.candidates and self._state.source_of(candidate) == source
        return not path.exists()
