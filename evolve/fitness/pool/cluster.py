"""Judge nodes in a Ray cluster: an actor for each GPU, or for each host's CPU."""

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
from evolve.fitness.pool.node import JudgeSpec, NodeAbsent, NodeLost
from evolve.fitness.pool.registry import NodeRegistry
from evolve.fitness.protocol import JudgeInfo, Request
from evolve.fitness.wire import Result
from evolve.utils.text import one_line

_POLL_SECONDS = 2
_CONNECT_SECONDS = 10
_MOST_CALLS = 128
_GPU_TYPE = "accelerator_type:"
_WANTED = {"cuda": "a GPU", "cpu": "a CPU", None: "a GPU or a CPU"}
_log = logging.getLogger("evolve")


@asynccontextmanager
async def discovering_nodes(
    settings: RaySettings, spec: JudgeSpec, device: str | None, registry: NodeRegistry
) -> AsyncIterator[None]:
    """Join a Ray cluster. Inside, its nodes are added to the registry as they appear."""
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
    task = asyncio.create_task(_NodeDiscovery(ray, settings, spec, device).run(registry))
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


class _NodeDiscovery:
    """Polls a Ray cluster for hosts with the wanted kind of device."""

    def __init__(self, ray: Any, settings: RaySettings, spec: JudgeSpec, kind: str | None) -> None:
        self._ray = ray
        self._gpu = settings.gpu
        self._spec = spec
        self._kind = kind or ("cuda" if settings.gpu else None)

    async def run(self, registry: NodeRegistry) -> None:
        """Add nodes until cancelled, and warn once whenever there are none."""
        last_warning = None
        while True:
            try:
                warning = (
                    None
                    if await self._add_new_nodes(registry)
                    else f"Waiting for {self._wanted()} to join the Ray cluster."
                )
            except UsageError as refusal:
                registry.failure = refusal
                return
            except Exception as error:  # noqa: BLE001 - Ray's faults are of many kinds, and most pass
                warning = f"Ray does not list its nodes: {one_line(str(error), 200)}"
            if warning and warning != last_warning:
                _log.warning(warning)
            last_warning = warning
            await asyncio.sleep(_POLL_SECONDS)

    def _wanted(self) -> str:
        return (
            f"a node with a GPU of the model {self._gpu}"
            if self._gpu
            else f"a node with {_WANTED[self._kind]}"
        )

    async def _add_new_nodes(self, registry: NodeRegistry) -> bool:
        """Add a node for each device that the registry lacks. Return whether any host is suitable."""
        nodes = self._suitable([host for host in await asyncio.to_thread(self._ray.nodes) if host["Alive"]])
        for node in nodes:
            place = f"{node['NodeManagerHostname']} ({node['NodeID'][:6]})"
            cpus, gpus = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU"))
            if self._kind == "cpu":  # a timing needs the whole node
                names, resources, cores = [place], {"num_cpus": cpus}, None
            else:
                names = [f"GPU {number} of {place}" for number in range(gpus)]
                resources, cores = {"num_gpus": 1, "num_cpus": 0}, max(1, cpus // gpus - 1)
            for name in filterfalse(registry.knows, names):
                arguments = self._spec, self._kind, cores
                registry.add(_RayNode(self._ray, name, node["NodeID"], resources, arguments))
        return bool(nodes)

    def _suitable(self, nodes: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return the hosts that can judge. The first ones seen fix the kind of device and the GPU model."""
        with_cpus, with_gpus = (
            [node for node in nodes if node["Resources"].get(name, 0) >= 1] for name in ("CPU", "GPU")
        )
        self._kind = self._kind or ("cuda" if with_gpus else "cpu" if with_cpus else None)
        if self._kind != "cuda":
            return with_cpus
        models = sorted({_gpu_model(node) for node in with_gpus})
        if len(models) > 1 and self._gpu is None:
            raise UsageError(
                f"times from different GPUs do not compare, so set ray.gpu to one of {', '.join(models)}"
            )
        self._gpu = models[0] if models and self._gpu is None else self._gpu
        return [node for node in with_gpus if _gpu_model(node).lower() == (self._gpu or "").lower()]


def _gpu_model(node: dict[str, Any]) -> str:
    return next(
        (name.removeprefix(_GPU_TYPE) for name in node["Resources"] if name.startswith(_GPU_TYPE)), ""
    )


class _RayNode:
    """A `JudgeNode` in a Ray cluster."""

    def __init__(
        self, ray: Any, name: str, node: str, resources: dict[str, int], arguments: tuple[Any, ...]
    ) -> None:
        self.name = name
        self.host = node
        self.has_device = False
        self._ray = ray
        self._arguments = arguments
        self._missing_tools: dict[str, str | None] = {}
        on_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        # Ray repeats nothing by itself, since a kernel that kills its node has to be counted.
        options = {"max_concurrency": _MOST_CALLS, "max_restarts": 0, "scheduling_strategy": on_node}
        self._actor = ray.remote(**options, **resources)(_JudgeActor).remote()

    async def open(self) -> JudgeInfo:
        if await self._call(self._actor.version) != _version():
            raise UsageError(f"{self.name} has another version of evolve")
        self.has_device = True
        info: JudgeInfo = await self._call(self._actor.open, *self._arguments)
        self._missing_tools = await self._call(self._actor.missing_tools)
        return info

    async def ask(self, request: Request[Result]) -> Result:
        try:
            await self._call(self._actor.version)
        except NodeLost as loss:  # while it was idle, which must not count against the kernel
            raise NodeAbsent(str(loss)) from None
        result: Result = await self._call(self._actor.ask, request)
        return result

    def require(self, backend: str) -> None:
        if missing := self._missing_tools.get(backend):
            raise UsageError(f"on {self.name}: {missing}")

    async def aclose(self) -> None:
        self._ray.kill(self._actor)  # its judge ends with it

    async def _call(self, method: Any, *arguments: Any) -> Any:
        """Call a method of the actor, and turn Ray's errors into UsageError or NodeLost."""
        errors = self._ray.exceptions
        try:
            return await method.remote(*arguments)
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


class _JudgeActor:
    """The Ray actor that holds a `_RayNode`'s judge, on the host that has the device."""

    def version(self) -> str:
        """Return the hash of this host's copy of evolve."""
        return _version()

    def open(self, spec: JudgeSpec, device: str | None, cores: int | None) -> JudgeInfo:
        """Start the judge."""
        self._judge, info = spec.start(device, cores)
        return info

    def missing_tools(self) -> dict[str, str | None]:
        """Return what this host lacks to build each kernel language, if anything."""
        return {name: backend.missing_tool(self._judge.bench.device) for name, backend in BACKENDS.items()}

    def ask(self, request: Request[Result]) -> Result:
        """Pass a request to the judge."""
        return self._judge.ask(request)


@cache
def _version() -> str:
    """Return a hash of the code that reaches a verdict."""
    root = Path(__file__).parents[2]
    packages = ("backends", "core", "fitness", "native", "problems", "tensors")
    files = sorted(file for package in packages for file in (root / package).rglob("*.py"))
    return digest(*(file.read_bytes() for file in files))
