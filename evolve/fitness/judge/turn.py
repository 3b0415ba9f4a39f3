"""Who may compute on the device: one thread at a time, and on a GPU one judge of all on this machine."""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch


class Turn:
    def __init__(self, device: torch.device) -> None:
        self._lock = threading.Lock()
        self._holder: threading.Thread | None = None
        self._calm = threading.Condition()
        self._stirring = 0
        self._quiet = False
        self._file: int | None = None
        if device.type == "cuda":
            path = f"/tmp/evolve-gpu-{torch.cuda.get_device_properties(device).uuid}.lock"
            with suppress(OSError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o444))
            with suppress(OSError):
                self._file = os.open(path, os.O_RDONLY)

    def __enter__(self) -> None:
        self._lock.acquire()
        self._holder = threading.current_thread()
        if self._file is not None:
            fcntl.flock(self._file, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            fcntl.flock(self._file, fcntl.LOCK_UN)
        self._holder = None
        self._lock.release()

    @contextmanager
    def given_up(self) -> Iterator[None]:
        """Let others compute meanwhile, if this thread has the turn."""
        if self._holder is not threading.current_thread():
            yield
            return
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    @contextmanager
    def stirring(self) -> Iterator[None]:
        """Around work that touches the device with no turn: a context or a profiler starting or ending.

        That does not move the median of short calls, but it can lengthen a burst.
        """
        with self._calm:
            self._calm.wait_for(lambda: not self._quiet)
            self._stirring += 1
        try:
            yield
        finally:
            with self._calm:
                self._stirring -= 1
                self._calm.notify_all()

    @contextmanager
    def quiet(self) -> Iterator[None]:
        """For the holder of the turn: wait until nothing stirs, and keep it so."""
        with self._calm:
            self._quiet = True
            self._calm.wait_for(lambda: not self._stirring)
        try:
            yield
        finally:
            with self._calm:
                self._quiet = False
                self._calm.notify_all()
