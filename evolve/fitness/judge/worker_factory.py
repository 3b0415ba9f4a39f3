"""Brings kernels into new workers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from evolve.backends import WithoutDevice, backend_of
from evolve.core.records import Stage
from evolve.core.source import digest
from evolve.fitness.judge.answers.cases import LARGE_BYTES
from evolve.fitness.judge.answers.reference import Reference
from evolve.fitness.judge.remote import SpawnerClient, Worker
from evolve.fitness.judge.runner import CandidateRunner
from evolve.fitness.judge.stages import stage
from evolve.fitness.judge.timing.device_lock import DeviceLock
from evolve.fitness.wire import Message

_ROOM_FOR_BANDS = 2 << 20


class WorkerFactory:
    def __init__(
        self, spawner: SpawnerClient, turn: DeviceLock, opening: Message, timeout: float, first: Reference
    ) -> None:
        self._first = first
        self._spawner = spawner
        self._turn = turn
        self._opening = opening
        self._timeout = timeout
        self._saw_recorded: set[str] = set()  # sources; a worker may leave what it saw in their folder

    @contextmanager
    def enter(self, source: str | None, *, is_bystander: bool = False) -> Iterator[CandidateRunner]:
        """A new worker with a candidate built in it, or with the reference. This needs no turn."""
        device = torch.device(self._opening["device"])
        interpreted = (
            device.type == "cpu" and backend_of(source or "").without_device is WithoutDevice.INTERPRET
        )
        with self._spawner.folder(digest(source)) as folder:
            worker = Worker(self._spawner, folder, self._turn, keeps_turn=is_bystander and source is None)
            runner = CandidateRunner(
                worker, device, self._timeout, interpreted=interpreted, is_bystander=is_bystander
            )
            runner.has_seen_recorded = folder.name in self._saw_recorded
            try:
                with self._turn.stirring():
                    worker.ask(self._opening, None)  # outside any stage: a failure here is the harness's
                    if not (is_bystander and self._first.bytes >= LARGE_BYTES):
                        room = self._first.bytes + _ROOM_FOR_BANDS
                        runner.make_room(room, output_bytes=self._first.output_bytes)
                if source is not None:
                    with stage(Stage.BUILD):
                        runner.load(source)
                yield runner
            finally:
                if runner.has_seen_recorded:
                    self._saw_recorded.add(folder.name)
                with self._turn.stirring():
                    runner.close()
