"""Measures a workload: warms it up, and keeps the quickest of a few recorded passes."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch

from evolve.core.errors import UsageError
from evolve.fitness.arena import synchronize
from evolve.fitness.judge.timing.device_lock import DeviceLock
from evolve.models.extraction.calls import Span
from evolve.models.extraction.catalogue import Catalogue
from evolve.models.extraction.clock import ELSEWHERE, Clock, GpuClock
from evolve.models.extraction.recorder import Recorder
from evolve.models.workloads import Workload

_MOST_PASSES = 3
_ENOUGH_SECONDS = 10
_DISTURBED, _TRACING_US = 3, 20  # what tracing may add to a step on a CPU
_log = logging.getLogger("evolve")


@dataclass(frozen=True)
class Pass:
    root: Span
    elsewhere_us: float  # in kernels that PyTorch did not launch
    wall_us: float

    @property
    def time_us(self) -> float:
        return self.root.time_us + self.elsewhere_us


def measure(workload: Workload) -> Pass:
    with torch.compiler.set_stance("force_eager"):  # for any part that is compiled already
        (run := workload.prepared(0))()
        with DeviceLock(workload.device):
            return _measure(workload, run)


def _measure(workload: Workload, run: Callable[[], object]) -> Pass:
    synchronize(workload.device)
    began = time.perf_counter()
    run()
    synchronize(workload.device)
    wall_us = 1e6 * (time.perf_counter() - began)
    catalogue = Catalogue(workload.model)
    passes: list[Pass] = []
    while not passes or (len(passes) < _MOST_PASSES and time.perf_counter() - began < _ENOUGH_SECONDS):
        clock = GpuClock() if workload.device.type == "cuda" else Clock()
        recorder = Recorder(workload.model, clock, catalogue)
        recorder.record(run)
        _give_times(recorder.root, clock)
        passes.append(Pass(recorder.root, clock.times_us[ELSEWHERE], wall_us))
    if not (quickest := min(passes, key=lambda one: one.time_us)).time_us:
        raise UsageError(f"the model does no work on {workload.device}")
    if quickest.time_us > _DISTURBED * (wall_us + _TRACING_US * quickest.root.end):
        _log.warning("The operators took far longer than a whole pass, so the shares are unsure.")
    return quickest


def _give_times(root: Span, clock: Clock) -> None:
    before = [0.0, *accumulate(clock.times_us[step] for step in range(root.end))]
    for span in root.walk():
        span.time_us = before[span.end] - before[span.start]
