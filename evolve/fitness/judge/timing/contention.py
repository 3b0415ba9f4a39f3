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

from evolve.core.errors import Busy
from evolve.fitness.judge.timing.device_lock import DeviceLock

_HEAD_STARTS = (6_000_000, 30_000_000, 150_000_000)  # in cycles, from about 3 ms
_STEP_CYCLES, _STEPS = 200_000, 48  # about 5 ms in all
_STRETCHED = 1.05  # a calm H100 gives 1.00, and a program that waits for each of its small kernels 1.11
_LOOKS = 7
_SECONDS_TO_PASS = 3  # for a load that is over soon
_TRIES = 3
_Result = TypeVar("_Result")


class ContentionMonitor:
    """For the holder of the turn."""

    def __init__(self, device: torch.device, turn: DeviceLock, *, is_on: bool) -> None:
        self._device = device
        self._turn = turn
        self._is_on = is_on

    def undisturbed(self, timing: Callable[[], _Result]) -> _Result:
        """Its result from a try with a calm GPU before and after. Raises Busy."""
        for _ in range(_TRIES):
            self.require_calm()
            result = timing()
            if self._is_calm(within=0):
                return result
        raise self._busy()

    def require_calm(self) -> None:
        if not self._is_calm(within=_SECONDS_TO_PASS):
            raise self._busy()

    def _is_calm(self, *, within: float) -> bool:
        if not self._is_on or max(stretch(), stretch()) < _STRETCHED:
            return True
        with self._turn.quiet():  # it may have been a worker of ours, starting or ending
            deadline = time.monotonic() + within
            while (
                median(stretch() for _ in range(_LOOKS)) >= _STRETCHED
                and not self._turn.is_anyone_compiling()
            ):
                if time.monotonic() >= deadline:
                    return False
        return True

    def _busy(self) -> Busy:
        return Busy(f"another program is using {self._device}, so times from it cannot be trusted")


def stretch() -> float:
    """The time of the row, over what its median step would make it."""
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
