"""Chooses the few calls whose real values are kept: typical ones, and those that are extreme in some way.

For each measure of a call, such as the share of ignored labels, the call with the highest value is kept.
Typical calls are those with the highest values of measures that are random numbers.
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
_MAX_SAMPLED_KINDS = 24
_MAX_ELEMENTS_READ = 1 << 16
# What the highest value of a measure is worth. When too many calls are kept, the least valuable goes.
_FLOAT_WORTH, _TYPICAL_WORTH, _STRUCTURE_WORTH = 1, 3, 4


class Measure(NamedTuple):
    """One way in which a call can be extreme."""

    name: Hashable
    worth: int


@dataclass(eq=False)
class SampleProposal:
    """A call that would set a new maximum for some measure."""

    kind: str
    measures: dict[Measure, float]
    snapshot: TensorSnapshot | None  # None if it is too large to keep


class KeptCall(NamedTuple):
    """A call whose values are in the sample."""

    kind: str
    tensors: tuple[StoredTensor, ...]
    is_typical: bool


class Sampler:
    """Keeps the calls that hold the maximum of some measure, within limits on their number and size."""

    def __init__(self) -> None:
        self.blobs: Blobs = {}
        self._maxima: dict[Measure, float] = {}
        self._holders: dict[Measure, SampleProposal] = {}
        self._kinds: list[str] = []
        self._rng = random.Random(0)  # its own, so that the program's random numbers stay as they were

    def consider(self, kind: str, tensors: list[torch.Tensor], are_due: list[bool]) -> SampleProposal | None:
        """Return a copy of a call's values if it would be kept.

        `kind` identifies its shapes and scalars, and `are_due` says which of its tensors to look at.
        """
        if not tensors or not all(map(is_readable, tensors)):
            return None
        with suppress(RuntimeError):  # under vmap, or on a full device
            measures = dict(self._measure(kind, tensors, are_due))
            if not any(map(self._is_new_maximum, measures.items())):
                return None
            whole_bytes = sum(tensor.nbytes for tensor in tensors if not tensor.is_floating_point())
            snapshot = TensorSnapshot(tensors, self.blobs) if whole_bytes <= _MOST_INTEGER_BYTES else None
            return SampleProposal(
                kind, measures, snapshot if snapshot and _size(snapshot.blobs) <= MOST_BYTES else None
            )
        return None

    def keep(self, proposal: SampleProposal) -> None:
        """Add a proposed call, and drop the least valuable calls until the sample is within its limits."""
        exceeded = dict(filter(self._is_new_maximum, proposal.measures.items()))
        self._maxima |= exceeded
        if proposal.kind not in self._kinds and len(self._kinds) < _MAX_SAMPLED_KINDS:
            self._kinds.append(proposal.kind)
        if proposal.snapshot:
            self._holders |= dict.fromkeys(exceeded, proposal)
        while True:
            worths = Counter[SampleProposal]()
            for measure, holder in self._holders.items():
                worths[holder] += measure.worth
            self.blobs = {
                key: blob for call in worths if call.snapshot for key, blob in call.snapshot.blobs.items()
            }
            if len(worths) <= MOST_CALLS and _size(self.blobs) <= MOST_BYTES:
                return
            least = min(worths, key=worths.__getitem__)
            self._holders = {measure: call for measure, call in self._holders.items() if call is not least}

    def kept(self) -> list[KeptCall]:
        """Return the calls in the sample."""
        typical = {holder for measure, holder in self._holders.items() if measure.worth == _TYPICAL_WORTH}
        holders = dict.fromkeys(self._holders.values())
        return [
            KeptCall(call.kind, call.snapshot.tensors, call in typical) for call in holders if call.snapshot
        ]

    def _is_new_maximum(self, item: tuple[Measure, float]) -> bool:
        return item[0] not in self._maxima or item[1] > self._maxima[item[0]]

    def _measure(
        self, kind: str, tensors: list[torch.Tensor], are_due: list[bool]
    ) -> Iterator[tuple[Measure, float]]:
        outline = tuple((tensor.dtype, tensor.ndim) for tensor in tensors)
        # Typical calls are drawn from all, from each order of size, and from each of the first kinds.
        pools: list[Hashable] = ["a", "b", "c", tuple(tensor.numel().bit_length() for tensor in tensors)]
        if kind in self._kinds or len(self._kinds) < _MAX_SAMPLED_KINDS:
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
    values = even_sample(tensor, _MAX_ELEMENTS_READ).double()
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
    steps = values.diff(append=values[-1:] + 1)
    rows = torch.atleast_2d(tensor).flatten(0, -2)[:_MAX_ELEMENTS_READ]
    in_rows = (rows[:: 1 + rows.numel() // _MAX_ELEMENTS_READ].long() > 0).double().mean(1)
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
