"""Shares a campaign's requests among judge nodes that come and go.

Cards of one model differ by more than many a gain. So any node may screen a kernel, but one of them, the
primary, confirms every elite and times every baseline.
"""

import asyncio
from dataclasses import dataclass
from typing import Protocol, cast

from msgspec.structs import replace

from evolve.backends import backend_of
from evolve.core.errors import DeviceBusy, JudgeFailed, UsageError
from evolve.core.records import Bench, Verdict
from evolve.fitness.pool.node import NodeAbsent, NodeLost
from evolve.fitness.pool.registry import NodeRegistry
from evolve.fitness.protocol import Evaluate, Incumbent, Request, SeedBaseline
from evolve.fitness.wire import Result

_MOST_CRASHES = 3
_GIVEN_UP = f"given up: its node or its judge died each of the {_MOST_CRASHES} times that it ran"


class Pool(Protocol):
    """What a campaign needs of its judges."""

    bench: Bench

    @property
    def workers(self) -> int:
        """Return how many requests it serves at once. That changes as judges come and go."""

    def require(self, backend: str) -> None:
        """Raise UsageError if kernels in that language cannot be built."""

    async def ask(self, request: Request[Result]) -> Result:
        """Have a judge carry out a request of `fitness.protocol`, and return its result."""

    async def evaluate(
        self, source: str, incumbent: Incumbent | None = None, seed: SeedBaseline | None = None
    ) -> Verdict:
        """Check a kernel and time it. If it may beat the incumbent, confirm that."""
        return await self.ask(Evaluate(source, incumbent, seed))


@dataclass
class _Tries:
    """What has happened to one request so far."""

    crashes: int = 0
    busy_since: float | None = None
    bench: Bench | None = None  # of the node that it last ran on


class JudgePool(Pool):
    """Sends each request to a node, and to another if that one fails."""

    def __init__(self, registry: NodeRegistry) -> None:
        self._registry = registry
        self._first = registry.members[0]
        self.bench = self._first.info.bench

    @property
    def workers(self) -> int:
        return sum(member.info.workers for member in self._registry.members) or 1

    def require(self, backend: str) -> None:
        self._first.node.require(backend)

    async def ask(self, request: Request[Result]) -> Result:
        tries = _Tries()
        if isinstance(request, Evaluate):
            self.require(backend_of(request.source).name)
            if verdict := await self._screen_out(request, tries):
                return cast(Result, verdict)
        return await self._send(request, tries, primary_only=True)

    async def _screen_out(self, request: Evaluate, tries: _Tries) -> Verdict | None:
        """Screen a kernel on any node. Return its verdict, or None if the primary has to judge it."""
        if not request.incumbent or len(self._registry.members) <= 1:
            return None
        unbeatable = Incumbent(request.incumbent.source, 0.0)  # so that the kernel is not confirmed there
        verdict = await self._send(replace(request, incumbent=unbeatable), tries, primary_only=False)
        if not (verdict.time_us and tries.bench):
            return verdict
        # Its time on the primary at best, going by eager's times on both nodes.
        best_us = verdict.time_us * min(1, self.bench.eager_us / tries.bench.eager_us)
        return None if best_us < request.incumbent.time_us else verdict

    async def _send(self, request: Request[Result], tries: _Tries, *, primary_only: bool) -> Result:
        """Send a request until a node answers it, or it has crashed too many.

        After one crash it gets a host to itself, so that any further crash is known to be its fault.
        """
        while tries.crashes < _MOST_CRASHES:
            async with self._registry.acquire(primary_only=primary_only, alone=tries.crashes > 0) as member:
                if member not in self._registry.members:
                    continue
                try:
                    tries.bench = member.info.bench
                    return await member.node.ask(request)
                except NodeLost as loss:
                    tries.crashes += not isinstance(loss, NodeAbsent)
                    self._registry.remove(member.node, loss)
                except DeviceBusy as load:
                    tries.busy_since = tries.busy_since or asyncio.get_running_loop().time()
                    self._registry.pause(member, load, tries.busy_since)
                except JudgeFailed:
                    if len(self._registry.members) == 1:  # then nothing shows whose fault it is
                        raise
                    tries.crashes += 1
                    self._registry.demote(member)
                except UsageError as fault:
                    self._registry.remove(member.node, fault)
        return request.abandoned(self.bench, _GIVEN_UP)
