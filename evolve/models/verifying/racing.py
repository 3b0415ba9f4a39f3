"""Times two forms of a model turn about, on the wall clock, so that launch cost counts and drift cancels."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from statistics import median
from typing import Self

import torch

from evolve.fitness.arena import synchronize
from evolve.fitness.judge.timing.device_lock import DeviceLock
from evolve.fitness.judge.timing.statistics import median_interval
from evolve.models.reports import Mode, Race
from evolve.models.verifying.outputs import resemble, tensors_in

_SAMPLE_SECONDS = 0.02
_LEAST_ROUNDS, _MOST_ROUNDS = 7, 31
_SECONDS, _SECONDS_IF_CLOSE = 2, 30
_WARM_UPS = 2


@dataclass(frozen=True)
class TimedModel:
    run: Callable[[], object]
    device: torch.device
    setting: Callable[[], AbstractContextManager[None]] = nullcontext

    def seconds(self, passes: int) -> float:
        """For one of them."""
        with self.setting():
            synchronize(self.device)
            began = time.perf_counter()
            for _ in range(passes):
                self.run()
            synchronize(self.device)
            return (time.perf_counter() - began) / passes

    def warm(self) -> float:
        return min(self.seconds(1) for _ in range(_WARM_UPS))

    def captured(self) -> Self:
        """As a CUDA graph. A launch that the capture missed would pass for a gain, so it is checked."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(self.device)
        with self.setting():
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                expected = tensors_in(self.run(), "output")
            stream.synchronize()
            with torch.cuda.graph(graph, stream=stream):
                replayed = tensors_in(self.run(), "output")
        graph.replay()
        if not resemble(replayed, expected):
            raise RuntimeError("a replay gives other outputs")
        return type(self)(graph.replay, self.device)


def race(mode: Mode, plain: TimedModel, evolved: TimedModel | None) -> Race:
    runners = [plain, *filter(None, [evolved])]
    for one in runners:
        one.seconds(1)  # it may compile, for which no campaign on this GPU should wait
    with DeviceLock(plain.device):
        return _race(mode, runners)


def _race(mode: Mode, runners: Sequence[TimedModel]) -> Race:
    passes = math.ceil(_SAMPLE_SECONDS / min(one.warm() for one in runners))
    times: list[list[float]] = [[] for _ in runners]
    began = time.perf_counter()
    for rounds in range(1, _MOST_ROUNDS + 1):
        for at in sorted(range(len(runners)), reverse=bool(rounds % 2)):
            times[at].append(1e6 * runners[at].seconds(passes))
        result = _result(mode, *times)
        is_close = result.interval and result.interval[0] <= 1 <= result.interval[1]
        if rounds >= _LEAST_ROUNDS and time.perf_counter() - began > (
            _SECONDS_IF_CLOSE if is_close else _SECONDS
        ):
            break
    return result


def _result(mode: Mode, plain: Sequence[float], evolved: Sequence[float] = ()) -> Race:
    if not evolved:
        return Race(mode, median(plain))
    ratios = [theirs / ours for theirs, ours in zip(plain, evolved, strict=True)]
    return Race(mode, median(plain), median(evolved), median(ratios), median_interval(ratios, 0.95))
