"""The lock that keeps other work off the device during a timing."""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

import torch

# These end the names of lock files, which other releases on the same machine must find too.
_TIMING_LOCK, _BACKGROUND_LOCK, _COMPILER_LOCK = "turn", "calm", "compiler"


class DeviceLock:
    """Lets one thread at a time compute on the device, and on a GPU one judge of all on this machine."""

    def __init__(self, device: torch.device) -> None:
        self._lock = threading.Lock()
        self._holder: threading.Thread | None = None
        self._held = ExitStack()
        self._gpu = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else None

    def __enter__(self) -> None:
        self._lock.acquire()
        self._holder = threading.current_thread()
        self._held.enter_context(self._file_lock(_TIMING_LOCK, fcntl.LOCK_EX))

    def __exit__(self, *_: object) -> None:
        self._held.close()
        self._holder = None
        self._lock.release()

    @contextmanager
    def released(self) -> Iterator[None]:
        """Release the lock inside, if this thread holds it."""
        if self._holder is not threading.current_thread():
            yield
            return
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    def untimed_work(self) -> AbstractContextManager[None]:
        """Mark long work on the GPU that nobody times. It keeps timings out, but not more of its kind."""
        return self._file_lock(_TIMING_LOCK, fcntl.LOCK_SH)

    def background_work(self) -> AbstractContextManager[None]:
        """Mark work that touches the GPU without the lock: a context or a profiler starting or ending.

        That does not move the median of short calls, but it can lengthen a burst.
        """
        return self._file_lock(_BACKGROUND_LOCK, fcntl.LOCK_SH)

    def without_background_work(self) -> AbstractContextManager[None]:
        """Wait for all background work to end, and allow none inside. Hold the lock first."""
        return self._file_lock(_BACKGROUND_LOCK, fcntl.LOCK_EX)

    def compiling(self) -> AbstractContextManager[None]:
        """Mark a run of torch.compile, which now and then launches kernels without the lock."""
        return self._file_lock(_COMPILER_LOCK, fcntl.LOCK_SH)

    def is_anyone_compiling(self) -> bool:
        """Return whether any judge on this GPU is inside `compiling`."""
        try:
            with self._file_lock(_COMPILER_LOCK, fcntl.LOCK_EX | fcntl.LOCK_NB):
                return False
        except BlockingIOError:
            return True

    @contextmanager
    def _file_lock(self, name: str, mode: int) -> Iterator[None]:
        """Lock a file for this GPU. Its path ignores TMPDIR, since every user must find the same file."""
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
