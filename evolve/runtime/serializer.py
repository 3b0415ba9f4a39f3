"""Runs a kernel's calls one after another, since it may keep counters or scratch space between them."""

import threading
from collections.abc import Callable
from typing import Any

import torch


class Serializer:
    """Orders calls across threads with a lock, and across CUDA streams with waits."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._streams: dict[int, tuple[int, torch.cuda.Stream]] = {}  # each GPU's last, with its handle

    def wrap(self, function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
        """Return a function that waits for earlier calls, from whichever thread or stream."""
        gpu = device.index if device.type == "cuda" else None

        def call(*arguments: Any) -> Any:
            with self._lock:
                if gpu is not None:
                    self._follow_last_stream(gpu)
                return function(*arguments)

        return call

    def _follow_last_stream(self, gpu: int) -> None:
        handle, last = torch._C._cuda_getCurrentRawStream(gpu), self._streams.get(gpu)
        # A stream that is being captured may not wait for one that is not.
        if (last and last[0] == handle) or torch.cuda.is_current_stream_capturing():
            return
        stream = torch.cuda.current_stream(gpu)
        if last:
            stream.wait_stream(last[1])
        self._streams[gpu] = handle, stream
