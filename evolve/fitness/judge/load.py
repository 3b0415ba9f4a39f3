"""Notices another program's work on the GPU, which would lengthen our timings.

The GPU gives each busy program slices of a millisecond or two. So a row of short, equal kernels takes longer
than the sum of its parts. Unlike NVML's figures, that needs no idle second, and no process ids.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from statistics import median

import torch

from evolve.errors import Busy
from evolve.fitness.judge.turn import Turn

_HEAD_START_CYCLES, _STEP_CYCLES, _STEPS = 6_000_000, 200_000, 48  # about 3 ms, and then 5 ms
_STRETCHED = 1.25
_LOOKS = 7
_SECONDS_TO_PASS = 3  # for a load that is over soon


class Lookout:
    def __init__(self, device: torch.device, turn: Turn, *, is_on: bool) -> None:
        self._device = device
        self._turn = turn
        self._is_on = is_on

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Around timings, for the holder of the turn. Raises Busy."""
        self._require_calm(_SECONDS_TO_PASS)
        yield
        self._require_calm(0)

    def _require_calm(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._is_loaded():
            if time.monotonic() >= deadline:
                raise Busy(f"another program is using {self._device}, so times from it cannot be trusted")

    def _is_loaded(self) -> bool:
        if not self._is_on or stretch() < _STRETCHED:
            return False
        with self._turn.quiet():  # it may have been a worker of ours, starting or ending
            return median(stretch() for _ in range(_LOOKS)) >= _STRETCHED


def stretch() -> float:
    """The time of the row, over what its median step would make it."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_STEPS + 1)]
    torch.cuda._sleep(_HEAD_START_CYCLES)
    for mark in marks:
        mark.record()
        torch.cuda._sleep(_STEP_CYCLES)
    has_caught_up = marks[0].query()  # then the gaps may be the host's
    torch.cuda.synchronize()
    steps = [before.elapsed_time(after) for before, after in pairwise(marks)]
    return 1.0 if has_caught_up else float(sum(steps) / (_STEPS * median(steps)))
