"""Tells whether a tensor that a kernel overwrites shares memory with another."""

from collections.abc import Sequence
from functools import lru_cache

import torch

_Axes = tuple[tuple[int, int], ...]  # the size and the stride in bytes of each; the last is one element's


def any_overlap(written: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> bool:
    """Return whether any of `written` may share an element with another of them, or with one of `others`."""
    everything = [*written, *others]
    return any(_overlap(tensor, other) for at, tensor in enumerate(written, 1) for other in everything[at:])


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    ours, theirs = first.untyped_storage(), second.untyped_storage()
    if not -theirs.nbytes() < theirs.data_ptr() - ours.data_ptr() < ours.nbytes():
        return False
    if not (first.numel() and second.numel()):
        return False
    return _may_intersect(_axes(first), _axes(second), second.data_ptr() - first.data_ptr())


def _axes(tensor: torch.Tensor) -> _Axes:
    strides = (stride * tensor.itemsize for stride in tensor.stride())
    return (*zip(tensor.shape, strides, strict=True), (tensor.itemsize, 1))


@lru_cache(maxsize=1024)
def _may_intersect(first: _Axes, second: _Axes, distance: int) -> bool:
    """Return whether two tensors that start `distance` bytes apart may share a byte.

    Slices that interleave, as q and k of one projection do, take different parts of some period.
    """
    if not -_extent(second) < distance < _extent(first):
        return False
    periods = {stride for _, stride in (*first, *second) if stride}
    return not any(
        _extent(first, period) <= distance % period <= period - _extent(second, period) for period in periods
    )


def _extent(axes: _Axes, period: int = 0) -> int:
    """Return the bytes from a tensor's first to its last, leaving out axes that move by whole periods."""
    return 1 + sum((size - 1) * stride for size, stride in axes if not period or stride % period)
