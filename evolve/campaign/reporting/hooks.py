"""Runs the user's commands for a new best and for a stop. Nothing that they do can stop a campaign."""

import asyncio
import logging

from evolve.campaign.reporting.winner_file import WinnerFile
from evolve.config import HookSettings
from evolve.llm import Redactor
from evolve.store import History
from evolve.utils import processes

_TIMEOUT = 60
_log = logging.getLogger("evolve")


class Hooks:
    """Runs the `best` and `stop` commands, with the campaign's results in their environment."""

    def __init__(self, settings: HookSettings, history: History, winner: WinnerFile) -> None:
        self._settings = settings
        self._history = history
        self._winner = winner
        self._announced = history.best()
        self._task: asyncio.Task[None] | None = None

    def announce_best(self) -> None:
        """Start the `best` command in the background.

        Only one runs at a time, and of the bests that come meanwhile, only the last is announced.
        """
        if self._settings.best and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._catch_up(self._settings.best))

    async def announce_stop(self, reason: str) -> None:
        """Wait for the `best` command, and then run the `stop` command."""
        if self._task:
            await self._task
        if self._settings.stop:
            await self._run("stop", self._settings.stop, EVOLVE_REASON=reason)

    async def _catch_up(self, command: str) -> None:
        while (best := self._history.best()) and best is not self._announced:
            self._announced = best
            await self._run("best", command)

    async def _run(self, event: str, command: str, **variables: str) -> None:
        history, best = self._history, self._history.best()
        variables |= {
            "EVOLVE_CAMPAIGN": str(self._winner.path.parent),
            "EVOLVE_USD": f"{history.used()['usd']:.2f}",
        }
        if best and (verdict := history.best_verdict()):
            variables |= {
                "EVOLVE_ID": best.id,
                "EVOLVE_WINNER": str(self._winner.path),
                "EVOLVE_TIME_US": f"{verdict.time_us:.2f}",
                "EVOLVE_SPEEDUP": f"{verdict.speedup:.3f}",
            }
        if gain := history.gain():
            variables["EVOLVE_SPEEDUP_OVER_SEED"] = f"{gain.ratio:.3f}"
        try:
            done = await processes.run(command, _TIMEOUT, variables=variables)
            fault = done.error_line if done.status else None
        except OSError as error:  # a TimeoutError is one, and has no text
            fault = str(error) or f"it was stopped after {_TIMEOUT} s"
        if fault:
            _log.warning(f"The {event} hook failed: {Redactor(command=command).line(fault)}")
