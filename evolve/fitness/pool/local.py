"""The stations of this machine: its GPUs, or else its CPU."""

import asyncio
import json
import logging
import os
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from evolve.core.errors import UsageError
from evolve.fitness.devices import require_compiler
from evolve.fitness.pool.node import Desk, JudgeSpec, NodeInfo, Task

_MOST_CALLS = 1024  # threads start only as they are needed
_LIST_GPUS = """
import json, torch
print(json.dumps([torch.cuda.get_device_name(one) for one in range(torch.cuda.device_count())]))
"""
_log = logging.getLogger("evolve")


class LocalNode:
    host = "this machine"
    is_placed = True

    def __init__(self, brief: JudgeSpec, device: str | None, cores: int | None) -> None:
        self.name = device or self.host
        self._arguments = brief, device, cores
        self._desk = Desk()
        self._threads = ThreadPoolExecutor(_MOST_CALLS, "judge")
        self._opening: Future[NodeInfo] = Future()

    async def open(self) -> NodeInfo:
        self._opening = self._threads.submit(self._desk.open, *self._arguments)
        return await asyncio.wrap_future(self._opening)

    async def call(self, task: Task, *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._threads.submit(self._desk.call, task, *arguments))

    def require(self, backend: str) -> None:
        require_compiler(backend, self._opening.result().bench.device)

    async def aclose(self) -> None:
        if not self._opening.cancel():
            await asyncio.to_thread(wait, [self._opening])
        self._threads.shutdown(wait=False, cancel_futures=True)  # closing the judge ends their calls
        await asyncio.to_thread(self._desk.close)


def nodes(brief: JudgeSpec, device: str | None) -> list[LocalNode]:
    chosen = devices(device)
    cores = max(1, len(os.sched_getaffinity(0)) // len(chosen) - 1) if len(chosen) > 1 else None
    return [LocalNode(brief, one, cores) for one in chosen]


def devices(device: str | None) -> list[str | None]:
    """Those that are named, or else every GPU of the first one's model."""
    if device and "," in device:
        names, numbers = gpu_names(), sorted({int(one) for one in device.removeprefix("cuda:").split(",")})
        if numbers[-1] >= len(names):
            raise UsageError(f"the device cuda:{numbers[-1]} is missing: PyTorch finds {len(names)} GPU(s)")
        if len({names[one] for one in numbers}) > 1:
            found = ", ".join(f"cuda:{one} is {names[one]}" for one in numbers)
            raise UsageError(f"times from different GPUs do not compare, so name those of one model: {found}")
        return [f"cuda:{one}" for one in numbers]
    if device not in (None, "cuda") or not _has_several_gpus() or not (names := gpu_names()):
        return [device]
    if others := [str(number) for number, name in enumerate(names) if name != names[0]]:
        _log.warning(
            f"Going on without cuda:{','.join(others)}, whose times would not compare with {names[0]}'s."
        )
    return [f"cuda:{number}" for number, name in enumerate(names) if name == names[0]]


def gpu_names() -> list[str]:
    """From a process of its own, for this one must not start CUDA."""
    done = subprocess.run([sys.executable, "-P", "-c", _LIST_GPUS], capture_output=True, text=True)
    if done.returncode:
        raise UsageError(f"PyTorch cannot list the GPUs: {done.stderr.strip().rpartition(os.linesep)[2]}")
    return list(json.loads(done.stdout.splitlines()[-1]))


def _has_several_gpus() -> bool:
    """It spares most machines the seconds that PyTorch takes to tell."""
    return len(list(Path("/dev").glob("nvidia[0-9]*"))) > 1
