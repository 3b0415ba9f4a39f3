"""Follows a campaign's log, and notes when each verdict and migration came."""

from typing import NamedTuple

from evolve.core.events import EventBus
from evolve.core.gc_utils import gc_paused
from evolve.core.records import Elapsed, Evaluation, Migration, Start
from evolve.population import IdeaStats
from evolve.store import History, Store


class TimelinePoint(NamedTuple):
    """How much of the budget had been used at some moment."""

    evaluations: int
    hours: float  # of running time
    usd: float


class Timeline:
    """A campaign's history and idea statistics, with the point at which each event happened."""

    def __init__(self) -> None:
        self.history = History()
        self.idea_stats = IdeaStats()
        self.judged: dict[str, TimelinePoint] = {}  # by candidate; the latest
        self.migrations: list[tuple[Migration, TimelinePoint]] = []
        self.now = TimelinePoint(0, 0, 0)
        self.last_written = 0.0  # in Unix time
        self._events = EventBus(self.history, self.idea_stats)
        self._seconds_stored_at = 0.0  # the Unix time at which `history.seconds` was exact

    @property
    def seen(self) -> int:
        """The sequence number of the last record that was read."""
        return self._events.seen

    @gc_paused()
    def catch_up(self, store: Store) -> None:
        """Read the records that were added since the last call."""
        history = self.history
        for seq, at, record in store.read_dated(after=self.seen):
            self._events.take(seq, record)
            self.last_written = at
            if isinstance(record, Start | Elapsed):
                self._seconds_stored_at = at
            since_stored = at - self._seconds_stored_at if isinstance(history.phase, Start) else 0
            hours = (history.seconds + since_stored) / 3600
            if isinstance(record, Evaluation | Elapsed):  # others may come between a kill and the next run
                self.now = TimelinePoint(history.evaluations, max(self.now.hours, hours), history.usd)
            if isinstance(record, Evaluation):
                self.judged[record.candidate] = self.now
            elif isinstance(record, Migration):
                self.migrations.append((record, self.now))
