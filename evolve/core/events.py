"""Feeds a campaign's log to everything that is derived from it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from evolve.core.errors import damaged
from evolve.core.gc_utils import gc_paused
from evolve.core.records import STORED_KINDS, Record

Handlers = Mapping[type[Record], Callable[[Any], None]]


class Observer(Protocol):
    """Something that is derived from the log."""

    def handlers(self) -> Handlers:
        """Return the method to call for each kind of record that it needs."""


class EventBus:
    """Passes each record to its observers, in their order.

    Resuming a long campaign goes through a million records, and a table is much faster than `match`.
    """

    def __init__(self, *observers: Observer) -> None:
        tables = [observer.handlers() for observer in observers]
        self._handlers = {kind: [table[kind] for table in tables if kind in table] for kind in STORED_KINDS}
        self.seen = 0  # the last sequence number

    def __call__(self, log: Iterable[tuple[int, Record]]) -> None:
        with gc_paused():
            for seq, record in log:
                self.take(seq, record)

    def take(self, seq: int, record: Record) -> None:
        """Pass one record to its observers."""
        self.seen = seq
        try:
            for handler in self._handlers[type(record)]:
                handler(record)
        except (KeyError, AttributeError) as error:
            raise damaged("campaign.db", f"record {seq} refers to something that is missing") from error
