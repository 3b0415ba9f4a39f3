"""Shares a campaign's judging among stations that come and go.

Cards of one model differ by more than many a gain. So any station may screen a kernel, but one of them, the
referee, confirms every elite and times every baseline.
"""

import asyncio
from dataclasses import dataclass
from typing import Any

from evolve.backends import backend_of
from evolve.core.errors import Busy, JudgeFailed, UsageError
from evolve.core.records import Baseline, Bench, Inspection, Precision, Stage, Verdict
from evolve.core.source import fingerprint
from evolve.fitness.client import Incumbent, SeedBaseline
from evolve.fitness.pool.node import NodeAbsent, NodeLost, Task
from evolve.fitness.pool.registry import NodeRegistry

_STRIKES = 3
_GIVEN_UP = f"given up: its node or its judge died each of the {_STRIKES} times that it ran"


@dataclass
class _JudgeTask:
    """One piece of work, through all of its tries."""

    strikes: int = 0
    busy_since: float | None = None
    bench: Bench | None = None  # where it was last done


class JudgePool:
    def __init__(self, registry: NodeRegistry) -> None:
        self._registry = registry
        self._first = registry.members[0]
        self.bench = self._first.offer.bench

    @property
    def workers(self) -> int:
        return sum(one.offer.workers for one in self._registry.members) or 1

    def require(self, backend: str) -> None:
        self._first.node.require(backend)

    async def evaluate(
        self, source: str, incumbent: Incumbent | None = None, seed: SeedBaseline | None = None
    ) -> Verdict:
        self.require(backend_of(source).name)
        job, given_up = _JudgeTask(), Verdict(False, Stage.SMOKE, _GIVEN_UP)
        if incumbent and len(self._registry.members) > 1:
            unbeatable = Incumbent(incumbent.source, 0.0)  # so that the kernel is only screened
            screened = await self._do(job, "evaluate", source, unbeatable, seed, anywhere=True) or given_up
            if not (screened.time_us and self._as_on_referee(screened.time_us, job) < incumbent.time_us):
                return screened
        return await self._do(job, "evaluate", source, incumbent, seed) or given_up

    async def time_baseline(self, name: str, source: str | None) -> Baseline:
        given_up = Baseline(self.bench.key, name, reason=_GIVEN_UP)
        return await self._do(_JudgeTask(), "time_baseline", name, source) or given_up

    async def passes(self, source: str, precision: Precision) -> bool:
        return bool(await self._do(_JudgeTask(), "passes", source, precision))

    async def sanitize(self, source: str) -> Inspection:
        given_up = Inspection(fingerprint(source), self.bench.key, skipped=_GIVEN_UP)
        return await self._do(_JudgeTask(), "sanitize", source) or given_up

    def _as_on_referee(self, time_us: float, job: _JudgeTask) -> float:
        """At best, going by eager's times. It decides only whether the referee should look."""
        assert job.bench
        return time_us * min(1, self.bench.eager_us / job.bench.eager_us)

    async def _do(self, job: _JudgeTask, task: Task, *arguments: Any, anywhere: bool = False) -> Any:
        """None if it is given up. After one loss it has a node to itself, so that any more are its own."""
        while job.strikes < _STRIKES:
            async with self._registry.turn(of_referee=not anywhere, alone=job.strikes > 0) as member:
                if member not in self._registry.members:
                    continue
                try:
                    job.bench = member.offer.bench
                    return await member.node.call(task, *arguments)
                except NodeLost as loss:
                    job.strikes += not isinstance(loss, NodeAbsent)
                    self._registry.dismiss(member.node, loss)
                except Busy as load:
                    job.busy_since = job.busy_since or asyncio.get_running_loop().time()
                    self._registry.rest(member, load, job.busy_since)
                except JudgeFailed:
                    if len(self._registry.members) == 1:  # then nothing shows whose fault it is
                        raise
                    job.strikes += 1
                    self._registry.demote(member)
                except UsageError as fault:
                    self._registry.dismiss(member.node, fault)
        return None
