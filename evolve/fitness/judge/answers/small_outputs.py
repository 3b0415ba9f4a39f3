"""Finds the outputs that are far smaller than the rest, and the scale that each should be right at."""

from collections.abc import Sequence

import torch

from evolve.tensors.tolerance import Close, rms

_FAR_SMALLER = 1 / 16
_FEWEST_SIZEABLE = 8  # elements; a slice that one or two values dominate says nothing about its scale


def small_scales(close: Close, controls: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """Return a scale for each small output and infinity for the others, or None if none is small.

    Where some inputs were made small and the others large, `controls` holds the truth with all of them small,
    and with all of them large. An output that equals only the first depends on small inputs alone.
    """
    truth, least = close.truth, torch.finfo(close.dtype).tiny / torch.finfo(close.dtype).eps
    scales = torch.full_like(truth, torch.inf, dtype=torch.bfloat16)
    for axes in _slicings(truth.ndim) if truth.numel() else ():
        total, peak = (torch.linalg.vector_norm(truth, order, axes, keepdim=True) for order in (1, torch.inf))
        mean = total * (total.numel() / truth.numel())
        is_small = (mean < _FAR_SMALLER * close.scale) & (total > _FEWEST_SIZEABLE * peak)
        torch.minimum(scales, mean.clamp(min=least).where(is_small, torch.inf).bfloat16(), out=scales)
    if controls:
        all_small, all_large = controls
        is_small = (truth == all_small) & (truth != all_large) & (truth != 0)
        if share := int(is_small.count_nonzero()) / max(1, truth.numel()):
            scale = max(least, rms(truth.where(is_small, 0)) / share**0.5)
            scales = scales.clamp(max=scale).where(is_small, scales)
    return scales if scales.isfinite().any() else None


def _slicings(ndim: int) -> set[tuple[int, ...]]:
    """Return the axes that each kind of slice runs along: a row, or all that share an index on one axis."""
    if ndim < 2:
        return set()
    return {(ndim - 1,), *(tuple(axis for axis in range(ndim) if axis != kept) for kept in range(ndim))}
