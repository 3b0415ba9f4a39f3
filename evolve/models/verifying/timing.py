"""Times two forms of a model on the wall clock, so that launch cost counts.

Their passes are interleaved, so that drift cancels.
"""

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
from evolve.models.reports import Mode, ModelTiming
from evolve.models.verifying.outputs import roughly_equal, tensors_in

_SAMPLE_SECONDS = 0.02
_MIN_ROUNDS, _MAX_ROUNDS = 7, 31
_SECONDS, _SECONDS_IF_CLOSE = 2, 30
_WARM_UPS = 2


@dataclass(frozen=True)
class TimedModel:
    """One form of a model: a function that runs a pass, and the context that it runs in."""

    run: Callable[[], object]
    device: torch.device
    context: Callable[[], AbstractContextManager[None]] = nullcontext

    def seconds(self, passes: int) -> float:
        """Run some passes, and return the mean seconds of one."""
        with self.context():
            synchronize(self.device)
            began = time.perf_counter()
            for _ in range(passes):
                self.run()
            synchronize(self.device)
            return (time.perf_counter() - began) / passes

    def warm_up(self) -> float:
        """Run a few passes, and return the seconds of the fastest."""
        return min(self.seconds(1) for _ in range(_WARM_UPS))

    def captured(self) -> Self:
        """Return the model as a CUDA graph.

        The replay's outputs are checked, because a launch that the capture missed would look like a gain.
        """
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(self.device)
        with self.context():
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                expected = tensors_in(self.run(), "output")
            stream.synchronize()
            with torch.cuda.graph(graph, stream=stream):
                replayed = tensors_in(self.run(), "output")
        graph.replay()
        if not roughly_equal(replayed, expected):
            raise RuntimeError("a replay gives other outputs")
        return type(self)(graph.replay, self.device)


def time_models(mode: Mode, plain: TimedModel, evolved: TimedModel | None) -> ModelTiming:
    """Time the plain model, and the evolved one if there is one, while holding the device lock."""
    models = [plain, *filter(None, [evolved])]
    for model in models:
        model.seconds(1)  # it may compile, which should not hold up other users of the lock
    with DeviceLock(plain.device):
        return _time_interleaved(mode, models)


def _time_interleaved(mode: Mode, models: Sequence[TimedModel]) -> ModelTiming:
    passes = math.ceil(_SAMPLE_SECONDS / min(model.warm_up() for model in models))
    times: list[list[float]] = [[] for _ in models]
    began = time.perf_counter()
    for rounds in range(1, _MAX_ROUNDS + 1):
        for index in sorted(range(len(models)), reverse=bool(rounds % 2)):
            times[index].append(1e6 * models[index].seconds(passes))
        result = _result(mode, *times)
        is_close = result.interval and result.interval[0] <= 1 <= result.interval[1]
        if rounds >= _MIN_ROUNDS and time.perf_counter() - began > (
            _SECONDS_IF_CLOSE if is_close else _SECONDS
        ):
            break
    return result


def _result(mode: Mode, plain: Sequence[float], evolved: Sequence[float] = ()) -> ModelTiming:
    if not evolved:
        return ModelTiming(mode, median(plain))
    ratios = [plain_us / evolved_us for plain_us, evolved_us in zip(plain, evolved, strict=True)]
    return ModelTiming(mode, median(plain), median(evolved), median(ratios), median_interval(ratios, 0.95))
