"""The stations of a Ray cluster: an actor for each GPU, or for each node's CPU."""

import asyncio
import logging
import os
import re
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from itertools import filterfalse
from pathlib import Path
from typing import Any

from evolve.backends import BACKENDS
from evolve.config import RaySettings
from evolve.core.errors import UsageError
from evolve.core.source import digest
from evolve.fitness.devices import require_compiler
from evolve.fitness.pool.node import Desk, JudgeSpec, NodeAbsent, NodeInfo, NodeLost, Task
from evolve.fitness.pool.registry import NodeRegistry
from evolve.utils.text import one_line

_POLL_SECONDS = 2
_CONNECT_SECONDS = 10
_MOST_CALLS = 128
_GPU_TYPE = "accelerator_type:"
_WANTED = {"cuda": "a GPU", "cpu": "a CPU", None: "a GPU or a CPU"}
_log = logging.getLogger("evolve")


@asynccontextmanager
async def recruiting(
    settings: RaySettings, brief: JudgeSpec, device: str | None, registry: NodeRegistry
) -> AsyncIterator[None]:
    """Inside, the cluster's nodes are enlisted as they appear."""
    if device and ":" in device:
        raise UsageError(f"Ray hands out the GPUs, so give --device cuda, and not {device}")
    # Ray would take SIGTERM for a crash, and end this process before the work in flight is stored.
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
    try:
        import ray
    except ImportError:
        raise UsageError("the setting ray needs: pip install 'kernel-evolve[ray]'") from None
    is_ours = not ray.is_initialized()
    if is_ours:
        await asyncio.to_thread(_connect, ray, settings.address)
    task = asyncio.create_task(_Recruiter(ray, settings, brief, device).run(registry))
    try:
        yield
    finally:
        task.cancel()
        if is_ours:
            await asyncio.to_thread(ray.shutdown)


def _connect(ray: Any, address: str) -> None:
    try:
        if place := re.fullmatch(r"(?:ray://)?\[?(.+?)\]?:(\d+)", address):  # Ray would try for many minutes
            socket.create_connection((place[1], int(place[2])), _CONNECT_SECONDS).close()
        ray._private.worker._worker_logs_enabled = False  # or it prints pages of state for each dead node
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, OverflowError, ValueError, RuntimeError) as error:
        raise UsageError(f"cannot join the Ray cluster at {address}: {one_line(str(error), 400)}") from None


class _Recruiter:
    def __init__(self, ray: Any, settings: RaySettings, brief: JudgeSpec, kind: str | None) -> None:
        self._ray = ray
        self._gpu = settings.gpu
        self._brief = brief
        self._kind = kind or ("cuda" if settings.gpu else None)

    async def run(self, registry: NodeRegistry) -> None:
        told = None
        while True:
            try:
                news = (
                    None
                    if await self._enlist(registry)
                    else f"Waiting for {self._wanted()} to join the Ray cluster."
                )
            except UsageError as refusal:
                registry.failure = refusal
                return
            except Exception as error:  # noqa: BLE001 - Ray's faults are of many kinds, and most pass
                news = f"Ray does not list its nodes: {one_line(str(error), 200)}"
            if news and news != told:
                _log.warning(news)
            told = news
            await asyncio.sleep(_POLL_SECONDS)

    def _wanted(self) -> str:
        return (
            f"a node with a GPU of the model {self._gpu}"
            if self._gpu
            else f"a node with {_WANTED[self._kind]}"
        )

    async def _enlist(self, registry: NodeRegistry) -> bool:
        """False if no node suits."""
        nodes = self._suitable([one for one in await asyncio.to_thread(self._ray.nodes) if one["Alive"]])
        for node in nodes:
            place = f"{node['NodeManagerHostname']} ({node['NodeID'][:6]})"
            cpus, gpus = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU"))
            if self._kind == "cpu":  # a timing needs the whole node
                names, resources, cores = [place], {"num_cpus": cpus}, None
            else:
                names = [f"GPU {number} of {place}" for number in range(gpus)]
                resources, cores = {"num_gpus": 1, "num_cpus": 0}, max(1, cpus // gpus - 1)
            for name in filterfalse(registry.knows, names):
                opening = self._brief, self._kind, cores
                registry.enlist(_RayNode(self._ray, name, node["NodeID"], resources, opening))
        return bool(nodes)

    def _suitable(self, nodes: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The first that could judge settle the kind of device and the model of GPU."""
        with_cpus, with_gpus = (
            [one for one in nodes if one["Resources"].get(name, 0) >= 1] for name in ("CPU", "GPU")
        )
        self._kind = self._kind or ("cuda" if with_gpus else "cpu" if with_cpus else None)
        if self._kind != "cuda":
            return with_cpus
        models = sorted({_model(one) for one in with_gpus})
        if len(models) > 1 and self._gpu is None:
            raise UsageError(
                f"times from different GPUs do not compare, so set ray.gpu to one of {', '.join(models)}"
            )
        self._gpu = models[0] if models and self._gpu is None else self._gpu
        return [one for one in with_gpus if _model(one).lower() == (self._gpu or "").lower()]


def _model(node: dict[str, Any]) -> str:
    return next(
        (name.removeprefix(_GPU_TYPE) for name in node["Resources"] if name.startswith(_GPU_TYPE)), ""
    )


class _RayNode:
    def __init__(
        self, ray: Any, name: str, node: str, resources: dict[str, int], opening: tuple[Any, ...]
    ) -> None:
        self.name = name
        self.host = node
        self.is_placed = False
        self._ray = ray
        self._opening = opening
        self._lacks: dict[str, str] = {}
        on_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        # Ray repeats nothing by itself, for a kernel that kills its node has to be counted.
        options = {"max_concurrency": _MOST_CALLS, "max_restarts": 0, "scheduling_strategy": on_node}
        self._actor = ray.remote(**options, **resources)(_NodeDesk).remote()

    async def open(self) -> NodeInfo:
        if await self._ask("version") != _version():
            raise UsageError(f"{self.name} has another version of evolve")
        self.is_placed = True
        offer: NodeInfo = await self._ask("open", *self._opening)
        self._lacks = await self._ask("lacks", offer)
        return offer

    async def call(self, task: Task, *arguments: Any) -> Any:
        try:
            await self._ask("version")
        except NodeLost as loss:  # while it was idle, which must not count against the kernel
            raise NodeAbsent(str(loss)) from None
        return await self._ask("call", task, *arguments)

    def require(self, backend: str) -> None:
        if lack := self._lacks.get(backend):
            raise UsageError(f"on {self.name}: {lack}")

    async def aclose(self) -> None:
        self._ray.kill(self._actor)  # its judge ends with it

    async def _ask(self, method: str, *arguments: Any) -> Any:
        errors = self._ray.exceptions
        try:
            return await getattr(self._actor, method).remote(*arguments)
        except errors.RayTaskError as error:
            if type(error.cause) is UsageError:  # it may be this node's fault alone
                raise UsageError(f"on {self.name}: {error.cause}") from None
            raise error.cause from None
        except errors.RayError as error:
            if getattr(error, "actor_init_failed", False):
                raise UsageError(
                    f"{self.name} cannot load evolve: {str(error).strip().splitlines()[-1]}"
                ) from None
            raise NodeLost(one_line(str(error).partition("\n")[0].rstrip("."), 200)) from None


class _NodeDesk(Desk):
    def version(self) -> str:
        return _version()

    def lacks(self, offer: NodeInfo) -> dict[str, str]:
        found = {}
        for backend in BACKENDS:
            try:
                require_compiler(backend, offer.bench.device)
            except UsageError as error:
                found[backend] = str(error)
        return found


@cache
def _version() -> str:
    """Of the code that reaches a verdict."""
    package = Path(__file__).parents[2]
    files = [package / "records.py", *package.glob("fitness/**/*.py"), *package.glob("native/*.py")]
    return digest(*(one.read_bytes() for one in sorted(files)))
