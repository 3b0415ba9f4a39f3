"""Feeds a campaign's log to everything that is derived from it."""

from collections.abc import Iterable
from typing import get_args

from evolve.core.errors import damaged
from evolve.core.gc_utils import gc_paused
from evolve.core.records import Record


class EventBus:
    """An observer has a method for each kind of record that it cares for: `on_plan`, `on_reply` and so on.

    Resuming a long campaign goes through a million records, and a table is much faster than `match`.
    """

    def __init__(self, *observers: object) -> None:
        names = {kind: f"on_{kind.__name__.lower()}" for kind in get_args(Record)}
        self._handlers = {
            kind: [getattr(one, name) for one in observers if hasattr(one, name)]
            for kind, name in names.items()
        }
        self.seen = 0  # the last sequence number

    def __call__(self, log: Iterable[tuple[int, Record]]) -> None:
        with gc_paused():
            for seq, record in log:
                self.take(seq, record)

    def take(self, seq: int, record: Record) -> None:
        self.seen = seq
        try:
            for handler in self._handlers[type(record)]:
                handler(record)
        except (KeyError, AttributeError) as error:
            raise damaged("campaign.db", f"record {seq} refers to something that is missing") from error
