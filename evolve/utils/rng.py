"""Runs DEAP on a seeded generator. DEAP draws from the global `random`, which nothing else may touch."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_GLOBAL_RNG = threading.Lock()


@contextmanager
def deap_tools(rng: random.Random) -> Iterator[Any]:
    """Yield `deap.tools`, seeded from `rng`, and leave the global state as it was."""
    from deap import tools

    with _GLOBAL_RNG:
        state = random.getstate()
        random.seed(rng.getrandbits(64))
        try:
            yield tools
        finally:
            random.setstate(state)
