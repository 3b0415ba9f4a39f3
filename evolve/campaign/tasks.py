"""Tracks the LLM requests and the calls to the judges that are in flight."""

import asyncio
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from evolve.core.errors import UsageError

_POLL_SECONDS = 0.25  # other processes may add to the log at any time


class RunningTasks:
    """The loop's tasks, by attempt. The first UsageError is held back until all of them have ended.

    Raising it at once would throw away replies that have been paid for.
    """

    def __init__(self) -> None:
        self.requests: dict[str, asyncio.Task[None]] = {}
        self.evaluations: dict[str, asyncio.Task[None]] = {}
        self.diagnoses: dict[str, asyncio.Task[None]] = {}  # by structure
        self.error: UsageError | None = None

    def __bool__(self) -> bool:
        return bool(self.requests or self.evaluations or self.diagnoses)

    def start_request(self, attempt: str, work: Coroutine[Any, Any, None]) -> None:
        """Run a request to an LLM in the background."""
        self.requests[attempt] = asyncio.create_task(work)

    def start_evaluation(self, attempt: str, work: Coroutine[Any, Any, None]) -> None:
        """Run a call to the judges in the background."""
        self.evaluations[attempt] = asyncio.create_task(work)

    def start_diagnosis(self, structure: str, work: Coroutine[Any, Any, None]) -> None:
        """Have the judges diagnose a kernel in the background."""
        self.diagnoses[structure] = asyncio.create_task(work)

    @property
    def judges_busy(self) -> int:
        """How many calls to the judges are in flight."""
        return len(self.evaluations) + len(self.diagnoses)

    @contextmanager
    def holding_back_errors(self) -> Iterator[None]:
        """Keep a UsageError from the block as `error`, and do not raise it."""
        try:
            yield
        except UsageError as error:
            self.error = self.error or error

    async def wait(self) -> None:
        """Wait until a task ends or it is time to read the log again, and forget the tasks that ended."""
        if tasks := self._all():
            await asyncio.wait(tasks, timeout=_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        else:
            await asyncio.sleep(_POLL_SECONDS)
        for running in (self.requests, self.evaluations, self.diagnoses):
            for attempt in [attempt for attempt, task in running.items() if task.done()]:
                with self.holding_back_errors():
                    running.pop(attempt).result()

    def cancel(self) -> None:
        """Abandon all that is in flight."""
        for task in self._all():
            task.cancel()

    def _all(self) -> list[asyncio.Task[None]]:
        return [*self.requests.values(), *self.evaluations.values(), *self.diagnoses.values()]
