"""A campaign's store, with everything that is derived from it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Self

from evolve import config
from evolve.config import Settings
from evolve.core.errors import UsageError
from evolve.core.events import EventBus
from evolve.core.records import Bench, Record, Setup
from evolve.mutators import PromptRenderer
from evolve.population import Population
from evolve.store import History, Store
from evolve.utils.plugins import Plugins

_SOURCES_KEPT = 64


class CampaignState:
    """Holds the history and the population.

    They change only by reading the log, so a resumed campaign is the campaign that stopped.
    """

    def __init__(self, store: Store, settings: Settings, bench: Bench, plugins: Plugins) -> None:
        self.store = store
        self.settings = settings
        self.plugins = plugins
        self.history = History()
        self.population = Population(settings, bench, plugins)
        self._events = EventBus(self.history, self.population.idea_stats, self.population)
        self._prompts = PromptRenderer({})
        self._text = lru_cache(_SOURCES_KEPT)(store.text)  # each prompt reads the same few again
        self._failure: UsageError | None = None
        self.catch_up()

    @classmethod
    def as_stored(cls, store: Store) -> Self:
        """Return a campaign's state under the settings and on the bench of its last run."""
        settings = config.validate(store.latest(Setup).settings, "the campaign's settings")
        return cls(store, settings, store.latest(Bench), Plugins())

    @property
    def prompts(self) -> PromptRenderer:
        """The built-in templates, and those of the campaign's latest settings."""
        if self._prompts.own_templates is not self.history.setup.templates:
            self._prompts = PromptRenderer(self.history.setup.templates)
        return self._prompts

    def catch_up(self) -> None:
        """Read what was appended since, by this process or another."""
        if self._failure:
            raise self._failure
        self._events(self.store.read(after=self._events.seen))

    def record(self, *records: Record) -> None:
        """Append records to the log, and read them back into memory."""
        if records:
            self.store.append(*records)
            self.catch_up()

    @contextmanager
    def step(self) -> Iterator[None]:
        """Decide and record as one step, which no other process can come between."""
        committed = None
        try:
            with self.store.transaction():
                self.catch_up()
                committed = self._events.seen
                yield
        except UsageError as error:
            # Memory now holds records that were rolled back, so nothing more may be decided from it.
            if committed not in (None, self._events.seen):
                self._failure = error
            raise

    def rng(self, purpose: str) -> random.Random:
        """Return a random generator whose seed depends on the log alone, and so needs no saving."""
        return random.Random(f"{self.settings.seed} {len(self.history.plans)} {purpose}")

    def source_of(self, candidate: str) -> str:
        """Return a candidate's source."""
        return self._text(self.history.candidates[candidate].source)
