"""Holds Python's cycle collector back while many objects without cycles are made."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MANY = 100_000


@contextmanager
def gc_paused() -> Iterator[None]:
    """Records and syntax trees would set it off again and again, each time over the whole heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _MANY and not gc.get_freeze_count():
            gc.freeze()  # there and back is the one way to age objects without going through them
            gc.unfreeze()
        if was_enabled:
            gc.enable()
