"""The judge as a campaign sees it: calls to await, several at a time."""

import asyncio
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, Self

from evolve.config import FitnessSettings
from evolve.disk import require_room
from evolve.fitness.client import Judge, Rival, Yardstick, require_compiler
from evolve.records import Backend, Baseline, Bench, Inspection, Precision, Problem, Verdict


class Pool(Protocol):
    bench: Bench
    workers: int  # how many calls it serves at once

    def require(self, backend: Backend) -> None:
        """Raises UsageError if kernels in that language cannot be built."""

    async def evaluate(
        self, source: str, rival: Rival | None = None, seed: Yardstick | None = None
    ) -> Verdict: ...

    async def time_baseline(self, name: str, source: str | None) -> Baseline: ...

    async def passes(self, source: str, precision: Precision) -> bool: ...

    async def sanitize(self, source: str) -> Inspection: ...


class LocalPool:
    def __init__(self, judge: Judge, threads: ThreadPoolExecutor) -> None:
        self.bench = judge.bench
        self.workers = judge.workers
        self._judge = judge
        self._threads = threads

    @classmethod
    @contextmanager
    def open(cls, problem: Problem, settings: FitnessSettings, device: str | None) -> Iterator[Self]:
        with Judge(problem, settings, device) as judge:
            threads = ThreadPoolExecutor(judge.workers, "judge")
            try:
                yield cls(judge, threads)
            finally:
                threads.shutdown(wait=False, cancel_futures=True)  # closing the judge ends their calls

    def require(self, backend: Backend) -> None:
        require_compiler(backend, self.bench.device)

    async def evaluate(
        self, source: str, rival: Rival | None = None, seed: Yardstick | None = None
    ) -> Verdict:
        verdict = await asyncio.wrap_future(self._threads.submit(self._judge.evaluate, source, rival, seed))
        if not verdict.ok:
            require_room(Path(tempfile.gettempdir()))  # a build that had no room is not the kernel's fault
        return verdict

    async def time_baseline(self, name: str, source: str | None) -> Baseline:
        return await asyncio.wrap_future(self._threads.submit(self._judge.time_baseline, name, source))

    async def passes(self, source: str, precision: Precision) -> bool:
        return await asyncio.wrap_future(self._threads.submit(self._judge.passes, source, precision))

    async def sanitize(self, source: str) -> Inspection:
        return await asyncio.wrap_future(self._threads.submit(self._judge.sanitize, source))
