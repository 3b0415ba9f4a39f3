"""Decides whether a kernel is correct, and how fast it is.

Three kinds of process take part:

- The caller holds a `Judge` (`client`), or in a campaign a `Pool` of them (`pool/`). It imports no torch.
- The judge process (`judge/`) owns the reference and the verdict, and never imports a candidate.
- Each candidate runs in a new, confined worker (`worker/`, `confinement/`).

`protocol` has the messages between the first two, and `worker_protocol` those between the last two.
To add a check, see `judge/__init__.py`.
"""

from evolve.fitness.client import Judge
from evolve.fitness.devices import is_other_kind, require_device_name
from evolve.fitness.pool import Pool, open_pool
from evolve.fitness.protocol import Incumbent, SeedBaseline

__all__ = ["Incumbent", "Judge", "Pool", "SeedBaseline", "is_other_kind", "open_pool", "require_device_name"]
