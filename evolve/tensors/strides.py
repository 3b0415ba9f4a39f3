"""Places tensors with their strides and alignment. PyTorch's own copies lose any gaps and broadcasts."""

from typing import NamedTuple, Self

import torch

from evolve.tensors.spec import WIDEST_LOAD, TensorSpec, dtype_name, misalignment


class Slot(NamedTuple):
    """Where a tensor lies in an arena: a `TensorSpec` at an offset, in types that a message can hold."""

    offset: int
    dtype: str
    shape: list[int]
    strides: list[int]

    @classmethod
    def like(cls, tensor: torch.Tensor, offset: int) -> Self:
        """Return the slot for a tensor's layout at an offset in bytes."""
        return cls(offset, dtype_name(tensor.dtype), list(tensor.shape), list(tensor.stride()))

    @property
    def spec(self) -> TensorSpec:
        dtype = getattr(torch, self.dtype)
        return TensorSpec(dtype, tuple(self.shape), tuple(self.strides), self.offset % WIDEST_LOAD)

    @property
    def size(self) -> int:
        return self.spec.span_bytes


def laid_out_like(like: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return `values` with the strides and the storage offset of `like`. The gaps are poisoned."""
    lead = misalignment(like) // like.itemsize
    if values is like or not like.numel() or (values.stride() == like.stride() and not lead):
        return values
    spec = TensorSpec(values.dtype, tuple(like.shape), like.stride(), lead * values.itemsize)
    result = spec.allocate(values.device)
    unbroadcast = tuple(slice(None) if stride else slice(1) for stride in like.stride())
    result[unbroadcast].copy_(values[unbroadcast])
    return result


def clone_with_layout(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy that keeps a tensor's strides and alignment."""
    return laid_out_like(tensor, tensor.clone())
