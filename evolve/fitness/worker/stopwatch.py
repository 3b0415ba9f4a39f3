"""Times one call from a cold cache. The clocks are bound before a candidate could patch them."""

import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

_PROCESSOR_FIELD = 36  # of /proc/PID/stat, counted from the one after the name


class CpuStopwatch:
    """Times a call by the wall clock."""

    _FLUSH_BYTES_PER_THREAD = 8 << 20

    def __init__(self) -> None:
        self._flush = torch.empty(self._FLUSH_BYTES_PER_THREAD * torch.get_num_threads(), dtype=torch.uint8)
        self._clock = time.perf_counter
        self._seconds = 0.0
        self.flush_l2()
        self._threads = sorted(int(task.name) for task in Path("/proc/self/task").iterdir())

    def flush_l2(self) -> None:
        """Empty each core's L2 cache, which also wakes the OpenMP threads."""
        self._flush.add_(1)

    def run(self, call: Callable[[], Any], inputs: torch.Tensor) -> Any:
        """Time a call, and return its result."""
        self.flush_l2()
        if self._spread_threads():
            self.flush_l2()
        start = self._clock()
        result = call()
        self._seconds = self._clock() - start
        return result

    def read(self) -> dict[str, float]:
        """Return the last call's `time_us` and `launch_us`."""
        return {"time_us": self._seconds * 1e6, "launch_us": 0.0}

    def _spread_threads(self) -> bool:
        """Move each thread that shares a core with another to a free one. Return whether any was moved.

        On a busy machine Linux can leave two on one core for seconds. Each then spins through its time slice
        while it waits for the other, and every call takes milliseconds longer, in this worker alone.
        """
        moved = False
        with suppress(OSError):  # a thread has ended, or its place cannot be read or set here
            allowed, cores = os.sched_getaffinity(0), [_core_of(thread) for thread in self._threads]
            free = sorted(allowed - set(cores))
            for number, thread in enumerate(self._threads):
                if cores[number] in cores[:number] and free:
                    os.sched_setaffinity(thread, [free.pop()])
                    os.sched_setaffinity(thread, allowed)
                    moved = True
        return moved


def _core_of(thread: int) -> int:
    """Return the core that a thread last ran on."""
    fields = Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(")")[2].split()
    return int(fields[_PROCESSOR_FIELD])


class GpuStopwatch:
    """Times a call by CUDA events, queued behind enough work that the host has launched it all by then."""

    _FLUSH_BYTES = 256 << 20
    _FLUSH_SECONDS = 30e-6  # no GPU writes that many bytes faster
    _MOST_FLUSHES = 500

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream()
        start, self._end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._record_start, self._record_end, self._elapsed_ms = (
            start.record,
            self._end.record,
            start.elapsed_time,
        )
        self._clock, self._synchronize, self._invert = (
            time.perf_counter,
            torch.cuda.synchronize,
            torch.bitwise_not,
        )
        self._launches = deque([0.0], maxlen=2)  # the lesser of two is not a call that compiled
        self.flush_l2 = torch.empty(self._FLUSH_BYTES // 4, dtype=torch.int32, device=device).zero_
        # PyTorch loads each kernel on first use, which is slow, so do that before the device is locked.
        scrap = torch.empty(1024, dtype=torch.uint8, device=device).fill_(0)
        scrap.view(torch.int32).fill_(1).zero_().view(torch.int64).bitwise_not_()

    def run(self, call: Callable[[], Any], inputs: torch.Tensor) -> Any:
        """Queue a call between two events, and return its result. `inputs` are the bytes that it reads."""
        # The inputs are scrambled during the wait. A stream that ignores ours would run ahead of the
        # start event, untimed; this way it also computes the wrong answer.
        words = inputs.view(torch.int64)
        self._invert(words, out=words)
        self._synchronize()
        for _ in range(min(2 + int(min(self._launches) / self._FLUSH_SECONDS), self._MOST_FLUSHES)):
            self.flush_l2()
        self._invert(words, out=words)
        self.flush_l2()
        self._record_start(self._stream)
        began = self._clock()
        result = call()
        self._launches.append(self._clock() - began)
        self._record_end(self._stream)
        return result

    def read(self) -> dict[str, float]:
        """Return the last call's `time_us` and `launch_us`. Synchronize first."""
        return {"time_us": self._elapsed_ms(self._end) * 1e3, "launch_us": self._launches[-1] * 1e6}
