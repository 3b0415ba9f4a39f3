"""Shares a campaign's judging among stations that come and go.

Cards of one model differ by more than many a gain. So any station may screen a kernel, but one of them, the
referee, confirms every elite and times every baseline.
"""

import asyncio
from dataclasses import dataclass
from typing import Any

from evolve.core.errors import Busy, JudgeFailed, UsageError
from evolve.core.records import Backend, Baseline, Bench, Inspection, Precision, Stage, Verdict
from evolve.core.source import backend_of, fingerprint
from evolve.fitness.client import Rival, Yardstick
from evolve.fitness.pool.node import Absent, Lost, Task
from evolve.fitness.pool.registry import Roll

_STRIKES = 3
_GIVEN_UP = f"given up: its node or its judge died each of the {_STRIKES} times that it ran"


@dataclass
class _Errand:
    """One piece of work, through all of its tries."""

    strikes: int = 0
    busy_since: float | None = None
    bench: Bench | None = None  # where it was last done


class Fleet:
    def __init__(self, roll: Roll) -> None:
        self._roll = roll
        self._first = roll.members[0]
        self.bench = self._first.offer.bench

    @property
    def workers(self) -> int:
        return sum(one.offer.workers for one in self._roll.members) or 1

    def require(self, backend: Backend) -> None:
        self._first.station.require(backend)

    async def evaluate(
        self, source: str, rival: Rival | None = None, seed: Yardstick | None = None
    ) -> Verdict:
        self.require(backend_of(source))
        errand, given_up = _Errand(), Verdict(False, Stage.SMOKE, _GIVEN_UP)
        if rival and len(self._roll.members) > 1:
            unbeatable = Rival(rival.source, 0.0)  # so that the kernel is only screened
            screened = await self._do(errand, "evaluate", source, unbeatable, seed, anywhere=True) or given_up
            if not (screened.time_us and self._as_on_referee(screened.time_us, errand) < rival.time_us):
                return screened
        return await self._do(errand, "evaluate", source, rival, seed) or given_up

    async def time_baseline(self, name: str, source: str | None) -> Baseline:
        given_up = Baseline(self.bench.key, name, reason=_GIVEN_UP)
        return await self._do(_Errand(), "time_baseline", name, source) or given_up

    async def passes(self, source: str, precision: Precision) -> bool:
        return bool(await self._do(_Errand(), "passes", source, precision))

    async def sanitize(self, source: str) -> Inspection:
        given_up = Inspection(fingerprint(source), self.bench.key, skipped=_GIVEN_UP)
        return await self._do(_Errand(), "sanitize", source) or given_up

    def _as_on_referee(self, time_us: float, errand: _Errand) -> float:
        """At best, going by eager's times. It decides only whether the referee should look."""
        assert errand.bench
        return time_us * min(1, self.bench.eager_us / errand.bench.eager_us)

    async def _do(self, errand: _Errand, task: Task, *arguments: Any, anywhere: bool = False) -> Any:
        """None if it is given up. After one loss it has a node to itself, so that any more are its own."""
        while errand.strikes < _STRIKES:
            async with self._roll.turn(of_referee=not anywhere, alone=errand.strikes > 0) as member:
                if member not in self._roll.members:
                    continue
                try:
                    errand.bench = member.offer.bench
                    return await member.station.call(task, *arguments)
                except Lost as loss:
                    errand.strikes += not isinstance(loss, Absent)
                    self._roll.dismiss(member.station, loss)
                except Busy as load:
                    errand.busy_since = errand.busy_since or asyncio.get_running_loop().time()
                    self._roll.rest(member, load, errand.busy_since)
                except JudgeFailed:
                    if len(self._roll.members) == 1:  # then nothing shows whose fault it is
                        raise
                    errand.strikes += 1
                    self._roll.demote(member)
                except UsageError as fault:
                    self._roll.dismiss(member.station, fault)
        return None
