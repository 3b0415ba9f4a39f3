"""The judges as a campaign sees them: calls to await, several at a time, on one machine or on many."""

import threading
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Protocol

from evolve.config import Settings
from evolve.core.records import Baseline, Bench, Inspection, Precision, Problem, Verdict
from evolve.fitness.client import Incumbent, SeedBaseline
from evolve.fitness.devices import require_device_name
from evolve.fitness.pool import cluster, local
from evolve.fitness.pool.judge_pool import JudgePool
from evolve.fitness.pool.node import JudgeSpec
from evolve.fitness.pool.registry import NodeRegistry


class Pool(Protocol):
    bench: Bench

    @property
    def workers(self) -> int:
        """How many calls it serves at once. That changes as judges come and go."""

    def require(self, backend: str) -> None:
        """Raises UsageError if kernels in that language cannot be built."""

    async def evaluate(
        self, source: str, incumbent: Incumbent | None = None, seed: SeedBaseline | None = None
    ) -> Verdict: ...

    async def time_baseline(self, name: str, source: str | None) -> Baseline: ...

    async def passes(self, source: str, precision: Precision) -> bool: ...

    async def sanitize(self, source: str) -> Inspection: ...


@asynccontextmanager
async def open_pool(
    problem: Problem,
    settings: Settings,
    device: str | None,
    samples: bytes | None = None,
    *,
    stop: threading.Event,
) -> AsyncIterator[Pool]:
    """It is open once it has a judge. Others may join later."""
    require_device_name(device)
    brief = JudgeSpec(problem, settings.fitness, samples)
    registry = NodeRegistry(stop, settings.ray.wait) if settings.ray else NodeRegistry(stop)
    async with AsyncExitStack() as stack:
        if settings.ray:
            await stack.enter_async_context(cluster.recruiting(settings.ray, brief, device, registry))
        else:
            for node in local.nodes(brief, device):
                registry.enlist(node)
        stack.push_async_callback(registry.aclose)
        await registry.ready()
        yield JudgePool(registry)
