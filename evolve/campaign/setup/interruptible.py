"""Runs a coroutine from plain code, whether or not an event loop is running there already."""

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeVar

Result = TypeVar("Result")
_log = logging.getLogger("evolve")


def run_interruptibly(work: Callable[[threading.Event], Coroutine[Any, Any, Result]]) -> Result:
    """Run `work` in a thread, and return its result.

    The first KeyboardInterrupt sets the event that `work` is given, and the second cancels it.
    """
    stop = threading.Event()
    cancellers: list[Callable[[], object]] = []

    async def main() -> Result:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task
        cancellers.append(lambda: loop.call_soon_threadsafe(task.cancel))
        return await work(stop)

    with ThreadPoolExecutor(1, "campaign") as pool:
        future = pool.submit(asyncio.run, main())
        while not future.done():
            try:
                wait([future], timeout=0.2)
            except KeyboardInterrupt:
                if stop.is_set():
                    with suppress(RuntimeError, IndexError):  # its loop has ended, or not begun
                        cancellers[0]()
                    raise
                stop.set()
                _log.warning("Stopping once the work in flight is stored. Interrupt again to stop at once.")
        return future.result()
