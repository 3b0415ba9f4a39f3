"""Keeps a tensor's layout, which PyTorch's copies give up wherever it has gaps or repeats."""

from typing import NamedTuple, Self

import torch

POISON = 0xFF  # as every byte of a value, it is NaN in every float type


class Slot(NamedTuple):
    """Where a tensor lies in an arena."""

    offset: int
    dtype: str
    shape: list[int]
    strides: list[int]

    @classmethod
    def like(cls, tensor: torch.Tensor, offset: int) -> Self:
        return cls(
            offset, str(tensor.dtype).removeprefix("torch."), list(tensor.shape), list(tensor.stride())
        )

    @property
    def size(self) -> int:
        """The bytes from its first element to its last."""
        span = 1 + sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else span * int(getattr(torch, self.dtype).itemsize)


WIDEST_LOAD = 16  # bytes


def misalignment(tensor: torch.Tensor) -> int:
    """The bytes by which it starts past an address that suits every load."""
    return int(tensor.storage_offset()) * tensor.itemsize % WIDEST_LOAD


def laid_out_like(like: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`values`, with the strides and the misalignment of `like`. The gaps are poisoned."""
    lead = misalignment(like) // like.itemsize
    if values is like or not like.numel() or (values.stride() == like.stride() and not lead):
        return values
    span = lead + Slot.like(like, 0).size // like.itemsize
    memory = torch.full([span * values.itemsize], POISON, dtype=torch.uint8, device=values.device)
    result = memory.view(values.dtype).as_strided(like.shape, like.stride(), lead)
    once = tuple(slice(None) if stride else slice(1) for stride in like.stride())
    result[once].copy_(values[once])
    return result
