"""Gives each step of a pass its time on the device."""

import json
import time
import warnings
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.profiler import record_function

OURS = -1  # stands for a step, around work that is not the model's
ELSEWHERE = -2  # has the time of kernels that no step launched
_PREFIX = "evolve step "
_LAUNCHES = ("cuda_runtime", "cuda_driver")
_DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")


class Clock:
    """On the CPU, a step takes as long as its call."""

    def __init__(self) -> None:
        self.times_us: dict[int, float] = defaultdict(float)

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()

    @contextmanager
    def step(self, number: int) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.times_us[number] += 1e6 * (time.perf_counter() - began)


class GpuClock(Clock):
    """A step takes as long as the kernels that it launches, so tracing adds nothing to it."""

    @contextmanager
    def running(self) -> Iterator[None]:
        with TemporaryDirectory() as folder:
            with chrome_trace(path := Path(folder, "trace.json")):
                yield
                torch.cuda.synchronize()
            self.times_us |= kernel_times(json.loads(path.read_bytes())["traceEvents"])

    @contextmanager
    def step(self, number: int) -> Iterator[None]:
        with record_function(f"{_PREFIX}{number}"):
            yield


@contextmanager
def chrome_trace(path: Path) -> Iterator[None]:
    warnings.filterwarnings("ignore", ".*Profiler clears events")  # said even of a single cycle
    with torch.profiler.profile() as profiler:
        yield
    profiler.export_chrome_trace(str(path))


def kernel_times(events: list[dict[str, Any]]) -> dict[int, float]:
    """By step. A kernel shares a number with its launch, which lies within a step's range on the host."""
    ranges = sorted(
        (one["ts"], one["ts"] + one["dur"], int(one["name"].removeprefix(_PREFIX)))
        for one in events
        if one.get("cat") == "user_annotation" and one["name"].startswith(_PREFIX)
    )
    starts = [start for start, _, _ in ranges]
    owners = {}
    for launch in (one for one in events if one.get("cat") in _LAUNCHES):
        if (at := bisect_right(starts, launch["ts"])) and launch["ts"] <= ranges[at - 1][1]:
            owners[launch["args"]["correlation"]] = ranges[at - 1][2]
    times: dict[int, float] = defaultdict(float)
    for work in (one for one in events if one.get("cat") in _DEVICE_WORK):
        times[owners.get(work["args"].get("correlation"), ELSEWHERE)] += work["dur"]
    return times
