"""Decides whether a kernel is correct, and how fast it is.

Three kinds of process take part. The caller holds a `Judge`, or in a campaign a pool of them, and imports no
torch. The judge process (`judge/`) owns the reference and the verdict, and never imports a candidate. Each
candidate runs in a new worker (`worker/`). `client`, `pools`, `checking`, `devices` and `doctor` are the
caller's, and the other modules are shared by the judge and its workers.
"""

from evolve.fitness.client import Incumbent, Judge, SeedBaseline
from evolve.fitness.devices import is_other_kind, require_device_name
from evolve.fitness.pool import Pool, open_pool

__all__ = ["Incumbent", "Judge", "Pool", "SeedBaseline", "is_other_kind", "open_pool", "require_device_name"]
