"""Judge nodes on this machine: its GPUs, or else its CPU."""

import asyncio
import json
import logging
import os
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from evolve.core.errors import UsageError
from evolve.fitness.client import Judge
from evolve.fitness.devices import require_compiler
from evolve.fitness.pool.node import JudgeSpec
from evolve.fitness.protocol import JudgeInfo, Request
from evolve.fitness.wire import Result

_MOST_CALLS = 1024  # threads start only as they are needed
_LIST_GPUS = """
import json, torch
print(json.dumps([torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]))
"""
_log = logging.getLogger("evolve")


class LocalNode:
    """A `JudgeNode` on this machine. Each request waits for the judge in a thread of its own."""

    host = "this machine"
    has_device = True

    def __init__(self, spec: JudgeSpec, device: str | None, cores: int | None) -> None:
        self.name = device or self.host
        self._start = partial(spec.start, device, cores)
        self._threads = ThreadPoolExecutor(_MOST_CALLS, "judge")
        self._starting: Future[tuple[Judge, JudgeInfo]] = Future()

    async def open(self) -> JudgeInfo:
        self._starting = self._threads.submit(self._start)
        self._judge, info = await asyncio.wrap_future(self._starting)
        return info

    async def ask(self, request: Request[Result]) -> Result:
        return await asyncio.wrap_future(self._threads.submit(self._judge.ask, request))

    def require(self, backend: str) -> None:
        require_compiler(backend, self._judge.bench.device)

    async def aclose(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)  # closing the judge ends their calls
        if not self._starting.cancel():
            await asyncio.to_thread(self._close_once_started)

    def _close_once_started(self) -> None:
        if self._starting.exception() is None:
            self._starting.result()[0].close()


def nodes(spec: JudgeSpec, device: str | None) -> list[LocalNode]:
    """Return a node for each device to judge on. They share the CPU's cores."""
    chosen = devices(device)
    cores = max(1, len(os.sched_getaffinity(0)) // len(chosen) - 1) if len(chosen) > 1 else None
    return [LocalNode(spec, name, cores) for name in chosen]


def devices(device: str | None) -> list[str | None]:
    """Return the devices that are named, or else every GPU of the first one's model."""
    if device and "," in device:
        names, numbers = (
            gpu_names(),
            sorted({int(index) for index in device.removeprefix("cuda:").split(",")}),
        )
        if numbers[-1] >= len(names):
            raise UsageError(f"the device cuda:{numbers[-1]} is missing: PyTorch finds {len(names)} GPU(s)")
        if len({names[index] for index in numbers}) > 1:
            found = ", ".join(f"cuda:{index} is {names[index]}" for index in numbers)
            raise UsageError(f"times from different GPUs do not compare, so name those of one model: {found}")
        return [f"cuda:{index}" for index in numbers]
    if device not in (None, "cuda") or not _has_several_gpus() or not (names := gpu_names()):
        return [device]
    if others := [str(number) for number, name in enumerate(names) if name != names[0]]:
        _log.warning(
            f"Going on without cuda:{','.join(others)}, whose times would not compare with {names[0]}'s."
        )
    return [f"cuda:{number}" for number, name in enumerate(names) if name == names[0]]


def gpu_names() -> list[str]:
    """Return the model of each GPU. A subprocess finds them, because this one must not start CUDA."""
    done = subprocess.run([sys.executable, "-P", "-c", _LIST_GPUS], capture_output=True, text=True)
    if done.returncode:
        raise UsageError(f"PyTorch cannot list the GPUs: {done.stderr.strip().rpartition(os.linesep)[2]}")
    return list(json.loads(done.stdout.splitlines()[-1]))


def _has_several_gpus() -> bool:
    """Return whether there are several GPUs, without the seconds that PyTorch takes to tell."""
    return len(list(Path("/dev").glob("nvidia[0-9]*"))) > 1
