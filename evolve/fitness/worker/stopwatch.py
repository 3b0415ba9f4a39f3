"""Times one call from a cold cache. The clocks are bound before a candidate could patch them."""

import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from evolve.fitness.wire import Message

_PROCESSOR_FIELD = 36  # of /proc/PID/stat, counted from the one after the name


class CpuStopwatch:
    _FLUSH_BYTES_PER_THREAD = 8 << 20

    def __init__(self) -> None:
        self._flush = torch.empty(self._FLUSH_BYTES_PER_THREAD * torch.get_num_threads(), dtype=torch.uint8)
        self._clock = time.perf_counter
        self._seconds = 0.0
        self.flush_l2()
        self._threads = sorted(int(task.name) for task in Path("/proc/self/task").iterdir())

    def flush_l2(self) -> None:
        self._flush.add_(1)  # empties each core's L2, and wakes the OpenMP threads

    def run(self, call: Callable[[], Any], inputs: torch.Tensor) -> Any:
        self.flush_l2()
        if self._spread_threads():
            self.flush_l2()
        start = self._clock()
        result = call()
        self._seconds = self._clock() - start
        return result

    def read(self) -> Message:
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
    """Events, queued behind enough other work that the host has launched everything before they fire."""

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
        # PyTorch loads each kernel on first use, which is slow, and is better done before our turn.
        scrap = torch.empty(1024, dtype=torch.uint8, device=device).fill_(0)
        scrap.view(torch.int32).fill_(1).zero_().view(torch.int64).bitwise_not_()

    def run(self, call: Callable[[], Any], inputs: torch.Tensor) -> Any:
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

    def read(self) -> Message:
        return {"time_us": self._elapsed_ms(self._end) * 1e3, "launch_us": self._launches[-1] * 1e6}
