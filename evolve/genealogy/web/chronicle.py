"""A campaign's history, with the moment at which each verdict and migration came."""

from typing import NamedTuple

from evolve.core.events import EventBus
from evolve.core.gc_utils import gc_paused
from evolve.core.records import Elapsed, Evaluation, Migration, Start
from evolve.population import IdeaStats
from evolve.store import History, Store


class Moment(NamedTuple):
    evaluations: int
    hours: float  # of running time
    usd: float


class Chronicle:
    def __init__(self) -> None:
        self.history = History()
        self.idea_stats = IdeaStats()
        self.judged: dict[str, Moment] = {}  # by candidate; the latest
        self.moves: list[tuple[Migration, Moment]] = []
        self.now = Moment(0, 0, 0)
        self.last_written = 0.0  # in Unix time
        self._feed = EventBus(self.history, self.idea_stats)
        self._anchor = 0.0  # when `history.seconds` held

    @property
    def seen(self) -> int:
        return self._feed.seen

    @gc_paused()
    def catch_up(self, store: Store) -> None:
        history = self.history
        for seq, at, record in store.read_dated(after=self.seen):
            self._feed.take(seq, record)
            self.last_written = at
            if isinstance(record, Start | Elapsed):
                self._anchor = at
            seconds = history.seconds + (at - self._anchor if isinstance(history.phase, Start) else 0)
            if isinstance(record, Evaluation | Elapsed):  # others may come between a kill and the next run
                self.now = Moment(history.evaluations, max(self.now.hours, seconds / 3600), history.usd)
            if isinstance(record, Evaluation):
                self.judged[record.candidate] = self.now
            elif isinstance(record, Migration):
                self.moves.append((record, self.now))
