"""The judges as a campaign sees them: requests to await, several at a time, on one machine or on many.

`JudgePool` picks a node from the `NodeRegistry` for each request. A node is one `Judge` on one device, on
this machine (`local`) or in a Ray cluster (`cluster`).
"""

import threading
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from evolve.config import Settings
from evolve.core.records import Problem
from evolve.fitness.devices import require_device_name
from evolve.fitness.pool import cluster, local
from evolve.fitness.pool.judge_pool import JudgePool, Pool
from evolve.fitness.pool.node import JudgeSpec
from evolve.fitness.pool.registry import NodeRegistry

__all__ = ["Pool", "open_pool"]


@asynccontextmanager
async def open_pool(
    problem: Problem,
    settings: Settings,
    device: str | None,
    samples: bytes | None = None,
    *,
    stop: threading.Event,
) -> AsyncIterator[Pool]:
    """Start judges for a problem, and yield their pool once it has one. Others may join later."""
    require_device_name(device)
    spec = JudgeSpec(problem, settings.fitness, samples)
    registry = NodeRegistry(stop, settings.ray.wait) if settings.ray else NodeRegistry(stop)
    async with AsyncExitStack() as stack:
        if settings.ray:
            await stack.enter_async_context(cluster.discovering_nodes(settings.ray, spec, device, registry))
        else:
            for node in local.nodes(spec, device):
                registry.add(node)
        stack.push_async_callback(registry.aclose)
        await registry.ready()
        yield JudgePool(registry)
