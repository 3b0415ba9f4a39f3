"""Starts workers, and loads kernels into them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from evolve.backends import WithoutDevice, backend_of
from evolve.core.records import Stage
from evolve.core.source import digest
from evolve.fitness.judge.answers.cases import LARGE_BYTES
from evolve.fitness.judge.answers.reference import Reference
from evolve.fitness.judge.failures import stage
from evolve.fitness.judge.remote.runner import CandidateRunner
from evolve.fitness.judge.remote.spawner import SpawnerClient
from evolve.fitness.judge.remote.worker import Worker
from evolve.fitness.judge.timing.device_lock import DeviceLock
from evolve.fitness.worker_protocol import StartSession

_ROOM_FOR_BANDS = 2 << 20


class WorkerFactory:
    """Starts the workers of one problem. Each gets an arena that is large enough for the `first` shape."""

    def __init__(
        self,
        spawner: SpawnerClient,
        lock: DeviceLock,
        session: StartSession,
        timeout: float,
        first: Reference,
    ) -> None:
        self._first = first
        self._spawner = spawner
        self._lock = lock
        self._session = session
        self._timeout = timeout
        self._saw_recorded: set[str] = set()  # folders, in which a worker may have left the user's values

    @contextmanager
    def start(self, source: str | None, *, is_baseline: bool = False) -> Iterator[CandidateRunner]:
        """Yield a new worker with a kernel built in it, or with the reference. This needs no device lock."""
        device = torch.device(self._session.device)
        interpreted = (
            device.type == "cpu" and backend_of(source or "").without_device is WithoutDevice.INTERPRET
        )
        with self._spawner.folder(digest(source)) as folder:
            worker = Worker(self._spawner, folder, self._lock, keeps_lock=is_baseline and source is None)
            runner = CandidateRunner(
                worker, device, self._timeout, interpreted=interpreted, is_baseline=is_baseline
            )
            runner.has_seen_recorded = folder.name in self._saw_recorded
            try:
                with self._lock.background_work():
                    worker.ask(self._session, None)  # outside any stage: a failure here is the judge's
                    if not (is_baseline and self._first.bytes >= LARGE_BYTES):
                        room = self._first.bytes + _ROOM_FOR_BANDS
                        runner.make_room(room, output_bytes=self._first.output_bytes)
                if source is not None:
                    with stage(Stage.BUILD):
                        runner.load(source)
                yield runner
            finally:
                if runner.has_seen_recorded:
                    self._saw_recorded.add(folder.name)
                with self._lock.background_work():
                    runner.close()
