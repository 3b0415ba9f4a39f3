"""What a tensor's values are like: enough to draw others of their kind, and too little to give them away."""

from typing import Literal

import msgspec
import torch

_SAMPLE = 1 << 16
_MOST_LEVELS = 3
_FEWEST_FOR_LEVELS = 16
_GARBAGE = 1e15  # what `torch.empty` may hold


Repeat = Literal["halves", "pairs"]  # along the last axis, as in the two kinds of rotary table


class Values(msgspec.Struct, frozen=True):
    low: int | float
    high: int | float
    mean: float = 0.0
    spread: float = 0.0
    levels: tuple[tuple[float, float], ...] = ()  # of a mask of floats: each value, with its share
    repeat: Repeat | None = None
    ascending: bool = False
    distinct: bool = False
    filler: tuple[int, float] | None = (
        None  # a lone negative integer, such as an ignored label, with its share
    )


def summarise(tensor: torch.Tensor) -> Values | None:
    """None if they cannot be read, or say nothing."""
    is_capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    if tensor.is_meta or tensor.is_complex() or is_capturing or not tensor.numel():
        return None
    flat = tensor.detach().reshape(-1)
    sample = flat[:: len(flat) // _SAMPLE | 1].cpu()  # an odd step does not keep to a few columns
    if tensor.is_floating_point():
        return _of_floats(sample.double(), _repeat(tensor))
    return _of_integers(flat.cpu().long() if len(flat) <= _SAMPLE << 6 else sample.long())


def _repeat(tensor: torch.Tensor) -> Repeat | None:
    if not tensor.ndim or tensor.shape[-1] < 4 or tensor.shape[-1] % 2 or tensor.itemsize == 1:
        return None
    if torch.equal(*tensor.chunk(2, dim=-1)):
        return "halves"
    return "pairs" if torch.equal(tensor[..., ::2], tensor[..., 1::2]) else None


def _of_floats(values: torch.Tensor, repeat: Repeat | None) -> Values | None:
    if values.isnan().any():
        return None
    levels, counts = values.unique(return_counts=True)
    is_extreme = ~(values.abs() < _GARBAGE)
    if 1 < len(levels) <= _MOST_LEVELS and (len(values) >= _FEWEST_FOR_LEVELS or is_extreme.any()):
        shares = (counts / len(values)).tolist()
        return Values(0.0, 0.0, levels=tuple(zip(levels.tolist(), shares, strict=True)))
    if is_extreme.any():
        return None
    mean, spread = float(values.mean()), float(values.std(correction=0))
    return Values(float(levels[0]), float(levels[-1]), mean, spread, repeat=repeat)


def _of_integers(values: torch.Tensor) -> Values:
    mean, filler, negative = float(values.double().mean()), None, values < 0
    if negative.any() and not negative.all() and len(values[negative].unique()) == 1:
        filler, values = (int(values.min()), float(negative.double().mean())), values[~negative]
    return Values(
        int(values.min()),
        int(values.max()),
        mean,
        ascending=bool((values[1:] >= values[:-1]).all()),
        distinct=len(values.unique()) == len(values),
        filler=filler,
    )
