"""Brings kernels into new workers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from evolve.core.records import Stage
from evolve.core.source import backend_of, digest
from evolve.fitness.judge.answers.cases import LARGE_BYTES
from evolve.fitness.judge.answers.reference import Reference
from evolve.fitness.judge.remote import Spawner, Worker
from evolve.fitness.judge.runner import Contestant
from evolve.fitness.judge.stages import stage
from evolve.fitness.judge.timing.device_lock import Turn
from evolve.fitness.wire import Message

_ROOM_FOR_BANDS = 2 << 20


class Entrance:
    def __init__(
        self, spawner: Spawner, turn: Turn, opening: Message, timeout: float, first: Reference
    ) -> None:
        self._first = first
        self._spawner = spawner
        self._turn = turn
        self._opening = opening
        self._timeout = timeout
        self._saw_recorded: set[str] = set()  # sources; a worker may leave what it saw in their folder

    @contextmanager
    def enter(self, source: str | None, *, is_bystander: bool = False) -> Iterator[Contestant]:
        """A new worker with a candidate built in it, or with the reference. This needs no turn."""
        device = torch.device(self._opening["device"])
        interpreted = device.type == "cpu" and backend_of(source or "") == "triton"
        with self._spawner.folder(digest(source)) as folder:
            worker = Worker(self._spawner, folder, self._turn, keeps_turn=is_bystander and source is None)
            contestant = Contestant(
                worker, device, self._timeout, interpreted=interpreted, is_bystander=is_bystander
            )
            contestant.has_seen_recorded = folder.name in self._saw_recorded
            try:
                with self._turn.stirring():
                    worker.ask(self._opening, None)  # outside any stage: a failure here is the harness's
                    if not (is_bystander and self._first.bytes >= LARGE_BYTES):
                        room = self._first.bytes + _ROOM_FOR_BANDS
                        contestant.make_room(room, output_bytes=self._first.output_bytes)
                if source is not None:
                    with stage(Stage.BUILD):
                        contestant.load(source)
                yield contestant
            finally:
                if contestant.has_seen_recorded:
                    self._saw_recorded.add(folder.name)
                with self._turn.stirring():
                    contestant.close()
