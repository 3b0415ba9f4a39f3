"""Notices another program's work on the GPU, which would lengthen our timings.

The GPU gives each busy program slices of a millisecond or two. So a row of short, equal kernels takes longer
than the sum of its parts. Unlike NVML's figures, that needs no idle second, and no process ids.
"""

import time
from collections.abc import Callable
from itertools import pairwise
from statistics import median
from typing import TypeVar

import torch

from evolve.core.errors import DeviceBusy
from evolve.fitness.judge.timing.device_lock import DeviceLock

_HEAD_STARTS = (6_000_000, 30_000_000, 150_000_000)  # in cycles, from about 3 ms
_STEP_CYCLES, _STEPS = 200_000, 48  # about 5 ms in all
_BUSY_SLOWDOWN = 1.05  # an idle H100 gives 1.00, and a program that waits for each of its small kernels 1.11
_MEASUREMENTS = 7
_SECONDS_TO_PASS = 3  # for a load that is over soon
_TRIES = 3
_Result = TypeVar("_Result")


class ContentionMonitor:
    """Watches for another program's load on the GPU. Use it while holding the device lock."""

    def __init__(self, device: torch.device, lock: DeviceLock, *, is_on: bool) -> None:
        self._device = device
        self._lock = lock
        self._is_on = is_on

    def undisturbed(self, timing: Callable[[], _Result]) -> _Result:
        """Return the result of a timing with the GPU idle before and after. Retry, and then raise Busy."""
        for _ in range(_TRIES):
            self.require_idle()
            result = timing()
            if self._is_idle(within=0):
                return result
        raise self._busy()

    def require_idle(self) -> None:
        """Raise Busy if another program is using the GPU, and does not stop within seconds."""
        if not self._is_idle(within=_SECONDS_TO_PASS):
            raise self._busy()

    def _is_idle(self, *, within: float) -> bool:
        if not self._is_on or max(measure_slowdown(), measure_slowdown()) < _BUSY_SLOWDOWN:
            return True
        with self._lock.without_background_work():  # it may have been a worker of ours, starting or ending
            deadline = time.monotonic() + within
            while (
                median(measure_slowdown() for _ in range(_MEASUREMENTS)) >= _BUSY_SLOWDOWN
                and not self._lock.is_anyone_compiling()
            ):
                if time.monotonic() >= deadline:
                    return False
        return True

    def _busy(self) -> DeviceBusy:
        return DeviceBusy(f"another program is using {self._device}, so times from it cannot be trusted")


def measure_slowdown() -> float:
    """Return the time of a row of equal kernels, over what its median kernel would make it."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_STEPS + 1)]
    for head_start in _HEAD_STARTS:
        torch.cuda._sleep(head_start)
        for mark in marks:
            mark.record()
            torch.cuda._sleep(_STEP_CYCLES)
        has_caught_up = marks[0].query()  # then the gaps may be the host's
        torch.cuda.synchronize()
        if not has_caught_up:
            steps = [before.elapsed_time(after) for before, after in pairwise(marks)]
            return float(sum(steps) / (_STEPS * median(steps)))
    return 1.0
