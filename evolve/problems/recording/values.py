"""Summarises a tensor's values: enough to draw similar ones, and too little to reveal them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import msgspec
import torch

_SAMPLE = 1 << 16
_MOST_LEVELS = 3
_FEWEST_FOR_LEVELS = 16
GARBAGE = 1e9  # larger values are taken for the uninitialised memory of `torch.empty`

Repeat = Literal["halves", "pairs"]  # along the last axis, as in the two kinds of rotary table


class Floats(msgspec.Struct, frozen=True, tag="Floats"):
    """The distribution of a float tensor's values."""

    low: float
    high: float
    mean: float
    spread: float
    repeat: Repeat | None
    levels: tuple[tuple[float, float], ...]  # of a mask: each value, with its share
    in_every_row: tuple[float, ...]  # of a mask or a constant


class Integers(msgspec.Struct, frozen=True, tag="Integers"):
    """The values of an integer or bool tensor, over many calls, since positions and lengths change."""

    low: int
    high: int
    readings: int
    mean: float
    ascending: bool
    distinct: bool
    spans_all: bool  # each reading ran from `low` to `high`
    negatives: tuple[int, ...]  # two at most; a lone one is a mark, such as an ignored label
    negative_share: float
    least_natural: int | None
    in_every_row: tuple[int, ...]  # of 0 and 1
    distinct_in_rows: bool = False  # as the ids that a top-k picks are


Values = Floats | Integers


def summarise(tensor: torch.Tensor) -> Values | None:
    """Return a summary of a tensor's values, or None if they cannot be read or tell nothing."""
    if not is_readable(tensor) or tensor.is_complex() or not tensor.numel():
        return None
    with suppress(RuntimeError):  # as under vmap
        tensor = torch.atleast_1d(tensor.detach())
        return _of_floats(tensor) if tensor.is_floating_point() else _of_integers(tensor)
    return None


def is_readable(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has values that can be copied to the host now."""
    return not (tensor.is_meta or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))


def combined(parts: Sequence[Integers]) -> Integers:
    """Merge the summaries of several calls."""
    readings = sum(part.readings for part in parts)
    return Integers(
        low=min(part.low for part in parts),
        high=max(part.high for part in parts),
        readings=readings,
        mean=sum(part.mean * part.readings for part in parts) / readings,
        ascending=all(part.ascending for part in parts),
        distinct=all(part.distinct for part in parts),
        distinct_in_rows=all(part.distinct_in_rows for part in parts),
        spans_all=all(part.spans_all for part in parts)
        and len({(part.low, part.high) for part in parts}) == 1,
        negatives=tuple(sorted({value for part in parts for value in part.negatives})[:2]),
        negative_share=sum(part.negative_share * part.readings for part in parts) / readings,
        least_natural=min(
            (part.least_natural for part in parts if part.least_natural is not None), default=None
        ),
        in_every_row=tuple(value for value in (0, 1) if all(value in part.in_every_row for part in parts)),
    )


def _of_floats(tensor: torch.Tensor) -> Floats | None:
    tensor = tensor.half() if tensor.itemsize == 1 else tensor
    values = even_sample(tensor, _SAMPLE).double()
    levels, counts = values.unique(return_counts=True)
    is_extreme = bool((values.abs() >= GARBAGE).any())
    is_mask = 1 < len(levels) <= _MOST_LEVELS and (len(values) >= _FEWEST_FOR_LEVELS or is_extreme)
    if values.isnan().any() or (is_extreme and not is_mask):
        return None
    few = levels.tolist() if is_mask or len(levels) == 1 else []
    return Floats(
        low=float(levels[0]),
        high=float(levels[-1]),
        mean=float(values.mean()),
        spread=float(values.std(correction=0)),
        repeat=_repeat(tensor),
        levels=tuple(zip(few, (counts / len(values)).tolist(), strict=True)) if is_mask else (),
        in_every_row=tuple(level for level in few if _is_in_every_row(level, tensor)),
    )


def _of_integers(tensor: torch.Tensor) -> Integers:
    values = even_sample(tensor, _SAMPLE << 4).long()
    naturals, negatives = values[values >= 0], values[values < 0].unique()
    rows = tensor.reshape(-1, tensor.shape[-1])[: 1 + _SAMPLE // tensor.shape[-1]].long()
    in_order = naturals if len(negatives) == 1 else values
    return Integers(
        low=int(values.min()),
        high=int(values.max()),
        readings=1,
        mean=float(values.double().mean()),
        ascending=bool((in_order[1:] >= in_order[:-1]).all()),
        distinct=len(in_order.unique()) == len(in_order),
        distinct_in_rows=tensor.ndim > 1 and bool(rows.sort().values.diff().all()),
        spans_all=True,
        negatives=tuple(negatives[:2].tolist()),
        negative_share=1 - len(naturals) / len(values),
        least_natural=int(naturals.min()) if len(naturals) else None,
        in_every_row=tuple(
            value for value in (0, 1) if values.max() <= 1 and _is_in_every_row(value, tensor)
        ),
    )


def even_sample(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """Return about `size` evenly spaced elements, on the CPU."""
    flat = tensor.reshape(-1)
    return flat[:: len(flat) // size | 1].cpu()  # an odd step does not keep to a few columns


def _is_in_every_row(value: float, tensor: torch.Tensor) -> bool:
    return bool((tensor == value).any(dim=-1).all())


def _repeat(tensor: torch.Tensor) -> Repeat | None:
    if tensor.shape[-1] < 4 or tensor.shape[-1] % 2:
        return None
    if torch.equal(*tensor.chunk(2, dim=-1)):
        return "halves"
    return "pairs" if torch.equal(tensor[..., ::2], tensor[..., 1::2]) else None
