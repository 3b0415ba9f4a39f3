"""A campaign's store, with everything that is derived from it."""

from collections.abc import Iterator
from contextlib import contextmanager

from evolve import config
from evolve.population import Archipelago
from evolve.records import Record
from evolve.store import History, Store


class State:
    """Memory changes only by reading the log, so a resumed campaign is the campaign that stopped."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.history = History()
        log = list(store.read())
        for _, record in log:
            self.history.observe(record)
        self.settings = config.validate(self.history.setup.settings, "the campaign's settings")
        self.population = Archipelago(self.settings, self.history.bench)
        for _, record in log:
            self.population.observe(record)
        self._seen = log[-1][0]

    def catch_up(self) -> None:
        """Read what was appended since, by this process or another."""
        for seq, record in self.store.read(after=self._seen):
            self.history.observe(record)
            self.population.observe(record)
            self._seen = seq

    def record(self, *records: Record) -> None:
        self.store.append(*records)
        self.catch_up()

    @contextmanager
    def step(self) -> Iterator[None]:
        """Decide and record as one step, which no other process can come between."""
        with self.store.transaction():
            self.catch_up()
            yield

    def source_of(self, candidate: str) -> str:
        return self.store.text(self.history.candidates[candidate].source)
