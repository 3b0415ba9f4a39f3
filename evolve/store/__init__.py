"""The campaign database: an append-only log, and the indexes that are derived from it."""

from evolve.store.changes import Change, changes
from evolve.store.conversations import conversation
from evolve.store.database import Store, hold_for_run
from evolve.store.excerpts import excerpt
from evolve.store.history import History

__all__ = ["Change", "History", "Store", "changes", "conversation", "excerpt", "hold_for_run"]
