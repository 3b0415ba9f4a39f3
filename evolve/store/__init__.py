"""The campaign database: an append-only log, and the index that is derived from it."""

from evolve.store.database import Store, hold_for_run
from evolve.store.history import History

__all__ = ["History", "Store", "hold_for_run"]
