"""Who may compute on the device: one thread at a time, and on a GPU one judge of all on this machine."""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

import torch


class DeviceLock:
    def __init__(self, device: torch.device) -> None:
        self._lock = threading.Lock()
        self._holder: threading.Thread | None = None
        self._held = ExitStack()
        self._gpu = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else None

    def __enter__(self) -> None:
        self._lock.acquire()
        self._holder = threading.current_thread()
        self._held.enter_context(self._file_lock("turn", fcntl.LOCK_EX))

    def __exit__(self, *_: object) -> None:
        self._held.close()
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

    def untimed(self) -> AbstractContextManager[None]:
        """Around long work on the GPU that nobody times. It keeps timings out, but not more of its kind."""
        return self._file_lock("turn", fcntl.LOCK_SH)

    def stirring(self) -> AbstractContextManager[None]:
        """Around work that touches the GPU with no turn: a context or a profiler starting or ending.

        That does not move the median of short calls, but it can lengthen a burst.
        """
        return self._file_lock("calm", fcntl.LOCK_SH)

    def quiet(self) -> AbstractContextManager[None]:
        """For the holder of the turn: wait until nothing stirs, and keep it so."""
        return self._file_lock("calm", fcntl.LOCK_EX)

    def compiling(self) -> AbstractContextManager[None]:
        """Around torch.compile, which now and then runs kernels with no turn."""
        return self._file_lock("compiler", fcntl.LOCK_SH)

    def is_anyone_compiling(self) -> bool:
        try:
            with self._file_lock("compiler", fcntl.LOCK_EX | fcntl.LOCK_NB):
                return False
        except BlockingIOError:
            return True

    @contextmanager
    def _file_lock(self, name: str, mode: int) -> Iterator[None]:
        """The path ignores TMPDIR, for every user of the GPU must find the same file."""
        with ExitStack() as stack:
            if self._gpu:
                path = f"/tmp/evolve-gpu-{self._gpu}.{name}"
                with suppress(OSError):
                    os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o444))
                try:
                    fcntl.flock(stack.enter_context(os.fdopen(os.open(path, os.O_RDONLY))), mode)
                except BlockingIOError:
                    raise
                except OSError:
                    pass
            yield
