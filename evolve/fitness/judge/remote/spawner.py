"""The judge's handle on the spawner, the process that forks workers."""

import shutil
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from evolve.fitness.wire import Channel
from evolve.fitness.worker_protocol import ForkWorker, ReapWorker


class SpawnerClient:
    """Asks the spawner for workers, and manages their scratch folders."""

    def __init__(self, channel: Channel, device: torch.device) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._users: Counter[Path] = Counter()
        self._kept: set[Path] = set()
        self.root = Path(channel.receive(str))
        channel.send(device.type)

    def fork(self, folder: Path, connection: int, stderr: int) -> int:
        """Start a worker with these file descriptors, confined to a folder. Return its process id."""
        return self._ask(ForkWorker(str(folder)), [connection, stderr])

    def reap(self, pid: int) -> int:
        """Kill a worker, and return its exit status."""
        return self._ask(ReapWorker(pid))

    def keep(self, name: str) -> None:
        """Keep a folder, and the builds in it, for later workers."""
        self._kept.add(self.root / name)

    @contextmanager
    def folder(self, name: str) -> Iterator[Path]:
        """Yield a scratch folder. It is removed when its last user is done, unless it is kept."""
        path = self.root / name
        with self._lock:
            path.mkdir(exist_ok=True)
            self._users[path] += 1
        try:
            yield path
        finally:
            with self._lock:
                self._users -= Counter([path])
                if path not in self._users and path not in self._kept:
                    shutil.rmtree(path, ignore_errors=True)

    def _ask(self, request: ForkWorker | ReapWorker, descriptors: Sequence[int] = ()) -> int:
        with self._lock:
            self._channel.send(request, descriptors)
            return int(self._channel.receive(int))
