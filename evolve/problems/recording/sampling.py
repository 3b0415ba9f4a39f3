"""Chooses the few calls whose real values are kept: typical ones, and those that are extreme in some way.

Each measure of a call, such as the share of ignored labels, has a record. A call is kept while it holds one.
Typical calls hold the records of random numbers.
"""

import random
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import torch

from evolve.problems.recording.snapshots import TensorSnapshot
from evolve.problems.recording.values import even_sample, is_readable
from evolve.problems.samples import Blobs, StoredTensor

MOST_CALLS = 32
MOST_BYTES = 48_000_000  # compressed
_MOST_INTEGER_BYTES = 256_000_000  # of one call, before they are compressed
_KINDS_WITH_RECORDS = 24
_LOOKED_AT = 1 << 16
# What holding a record is worth, when too many calls hold one.
_FLOAT_WORTH, _TYPICAL_WORTH, _STRUCTURE_WORTH = 1, 3, 4


class Measure(NamedTuple):
    name: Hashable
    worth: int


@dataclass(eq=False)
class SampleProposal:
    """A call that would break a record."""

    kind: str
    measures: dict[Measure, float]
    snapshot: TensorSnapshot | None  # None if it is too large to keep


class KeptCall(NamedTuple):
    kind: str
    tensors: tuple[StoredTensor, ...]
    is_typical: bool


class Sampler:
    def __init__(self) -> None:
        self.blobs: Blobs = {}
        self._records: dict[Measure, float] = {}
        self._holders: dict[Measure, SampleProposal] = {}
        self._kinds: list[str] = []
        self._rng = random.Random(0)  # its own, so that the program's random numbers stay as they were

    def consider(self, kind: str, tensors: list[torch.Tensor], are_due: list[bool]) -> SampleProposal | None:
        """Return a copy of a call's values if it would be kept.

        `kind` tells its shapes and scalars, and `are_due` which of its tensors to look at.
        """
        if not tensors or not all(map(is_readable, tensors)):
            return None
        with suppress(RuntimeError):  # under vmap, or on a full device
            measures = dict(self._measure(kind, tensors, are_due))
            if not any(map(self._is_record, measures.items())):
                return None
            whole_bytes = sum(tensor.nbytes for tensor in tensors if not tensor.is_floating_point())
            snapshot = TensorSnapshot(tensors, self.blobs) if whole_bytes <= _MOST_INTEGER_BYTES else None
            return SampleProposal(
                kind, measures, snapshot if snapshot and _size(snapshot.blobs) <= MOST_BYTES else None
            )
        return None

    def keep(self, offer: SampleProposal) -> None:
        broken = dict(filter(self._is_record, offer.measures.items()))
        self._records |= broken
        if offer.kind not in self._kinds and len(self._kinds) < _KINDS_WITH_RECORDS:
            self._kinds.append(offer.kind)
        if offer.snapshot:
            self._holders |= dict.fromkeys(broken, offer)
        while True:
            worths = Counter[SampleProposal]()
            for measure, holder in self._holders.items():
                worths[holder] += measure.worth
            self.blobs = {
                key: blob for one in worths if one.snapshot for key, blob in one.snapshot.blobs.items()
            }
            if len(worths) <= MOST_CALLS and _size(self.blobs) <= MOST_BYTES:
                return
            least = min(worths, key=worths.__getitem__)
            self._holders = {measure: one for measure, one in self._holders.items() if one is not least}

    def kept(self) -> list[KeptCall]:
        typical = {holder for measure, holder in self._holders.items() if measure.worth == _TYPICAL_WORTH}
        holders = dict.fromkeys(self._holders.values())
        return [KeptCall(one.kind, one.snapshot.tensors, one in typical) for one in holders if one.snapshot]

    def _is_record(self, item: tuple[Measure, float]) -> bool:
        return item[0] not in self._records or item[1] > self._records[item[0]]

    def _measure(
        self, kind: str, tensors: list[torch.Tensor], are_due: list[bool]
    ) -> Iterator[tuple[Measure, float]]:
        outline = tuple((tensor.dtype, tensor.ndim) for tensor in tensors)
        # Typical calls are drawn from all, from each order of size, and from each of the first kinds.
        pools: list[Hashable] = ["a", "b", "c", tuple(tensor.numel().bit_length() for tensor in tensors)]
        if kind in self._kinds or len(self._kinds) < _KINDS_WITH_RECORDS:
            pools.append(kind)
        yield from ((Measure((outline, pool), _TYPICAL_WORTH), self._rng.random()) for pool in pools)
        for place, tensor in compress(enumerate(tensors), are_due):
            for name, (value, worth) in _traits(tensor.detach()).items():
                for sign in (1, -1):
                    yield Measure((outline, place, name, sign), worth), sign * value


def _traits(tensor: torch.Tensor) -> dict[str, tuple[float, int]]:
    """Return the ways in which a tensor can be extreme, each with its value and its worth."""
    traits = {"size": (float(tensor.numel()), _STRUCTURE_WORTH)}
    if not tensor.numel() or tensor.is_complex():
        return traits
    values = even_sample(tensor, _LOOKED_AT).double()
    if tensor.is_floating_point():
        is_finite = values.isfinite()
        finite = values.where(is_finite, 0)
        peak = torch.stack(tensor.aminmax()).abs().max() if tensor.itemsize > 1 else finite.abs().max()
        sizes = {"peak": peak if peak.isfinite() else finite.abs().max(), "mean": finite.mean()}
        shares = {
            "not finite": (~is_finite).double().mean(),
            "zero": (values == 0).double().mean().round(decimals=1),
        }
        traits |= {name: (float(value), _FLOAT_WORTH) for name, value in sizes.items()}
        return traits | {name: (float(value), _STRUCTURE_WORTH) for name, value in shares.items()}
    steps, rows = values.diff(append=values[-1:] + 1), torch.atleast_2d(tensor).flatten(0, -2)[:_LOOKED_AT]
    in_rows = (rows[:: 1 + rows.numel() // _LOOKED_AT].long() > 0).double().mean(1)
    found = {
        "least": values.min(),
        "greatest": values.max(),
        "commonest": values.unique(return_counts=True)[1].max() / len(values),
        "longest run": values.unique_consecutive(return_counts=True)[1].max(),
        "least step": steps[:-1].abs().min() if len(steps) > 1 else steps[0],
        "emptiest row": in_rows.min(),
        "fullest row": in_rows.max(),
    }
    return traits | {name: (float(value), _STRUCTURE_WORTH) for name, value in found.items()}


def _size(blobs: Blobs) -> int:
    return sum(blob.nbytes for blob in blobs.values())
