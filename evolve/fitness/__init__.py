"""Decides whether a kernel is correct, and how fast it is.

Three kinds of process take part. The caller holds a `Judge` and imports no torch. The judge process
(`judge/`) owns the reference and the verdict, and never imports a candidate. Each candidate runs in a
new worker (`worker/`). The modules beside those two are shared by both. `pools/` gives a campaign
a judge for each of its devices.
"""

from evolve.fitness.client import (
    Judge,
    Rival,
    Yardstick,
    is_other_kind,
    require_compiler,
    require_device_name,
)
from evolve.fitness.pools import Pool, open_pool

__all__ = [
    "Judge",
    "Pool",
    "Rival",
    "Yardstick",
    "is_other_kind",
    "open_pool",
    "require_compiler",
    "require_device_name",
]
