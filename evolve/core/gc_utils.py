"""Pauses Python's cycle collector while many objects without cycles are made."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_OBJECTS = 100_000


@contextmanager
def gc_paused() -> Iterator[None]:
    """Disable the garbage collector inside the block.

    Records and syntax trees would trigger it again and again, each time over the whole heap.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
            gc.freeze()  # freezing and unfreezing moves objects to the oldest generation without a scan
            gc.unfreeze()
        if was_enabled:
            gc.enable()
