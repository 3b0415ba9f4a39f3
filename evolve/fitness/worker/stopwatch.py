"""Times one call from a cold cache."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from evolve.fitness.wire import Message


class CpuStopwatch:
    _FLUSH_BYTES_PER_THREAD = 8 << 20

    def __init__(self) -> None:
        self._flush = torch.empty(self._FLUSH_BYTES_PER_THREAD * torch.get_num_threads(), dtype=torch.uint8)
        self._seconds = 0.0

    def run(self, call: Callable[[], Any], inputs: torch.Tensor) -> Any:
        self._flush.add_(1)  # empties each core's L2, and wakes the OpenMP threads
        start = perf_counter()
        result = call()
        self._seconds = perf_counter() - start
        return result

    def read(self) -> Message:
        return {"time_us": self._seconds * 1e6, "launch_us": 0.0}


class GpuStopwatch:
    """Events, queued behind enough other work that the host has launched everything before they fire."""

    _FLUSH_BYTES = 256 << 20
    _FLUSH_SECONDS = 40e-6  # no GPU writes that many bytes faster
    _MOST_FLUSHES = 500

    def __init__(self, device: torch.device) -> None:
        self._flush = torch.empty(self._FLUSH_BYTES // 4, dtype=torch.int32, device=device)
        self._start = torch.cuda.Event(enable_timing=True)
        self._end = torch.cuda.Event(enable_timing=True)
        self._launch_seconds = 0.0

    def run(self, call: Callable[[], Any], inputs: torch.Tensor) -> Any:
        # The inputs are scrambled during the wait. A stream that ignores ours would run ahead of the
        # start event, untimed; this way it also computes the wrong answer.
        words = inputs.view(torch.int64)
        words.bitwise_not_()
        torch.cuda.synchronize()
        for _ in range(min(4 + int(self._launch_seconds / self._FLUSH_SECONDS), self._MOST_FLUSHES)):
            self._flush.zero_()
        words.bitwise_not_()
        self._flush.zero_()
        stream = torch.cuda.current_stream()
        self._start.record(stream)
        began = perf_counter()
        result = call()
        self._launch_seconds = perf_counter() - began
        self._end.record(stream)
        return result

    def read(self) -> Message:
        return {"time_us": self._start.elapsed_time(self._end) * 1e3, "launch_us": self._launch_seconds * 1e6}
