"""Describes a tensor's layout: its dtype, shape, strides and alignment."""

from typing import NamedTuple, Self

import torch

WIDEST_LOAD = 16  # bytes
POISON = 0xFF  # a value whose bytes are all this is NaN in every float type


class TensorSpec(NamedTuple):
    """A tensor without its values and its device."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int = 0  # the bytes by which it starts past a multiple of `WIDEST_LOAD`

    @classmethod
    def of(cls, tensor: torch.Tensor, *, by_address: bool = False) -> Self:
        """Describe a tensor. Its storage is taken to be aligned, unless `by_address` is set."""
        lead = tensor.data_ptr() % WIDEST_LOAD if by_address and not tensor.is_meta else misalignment(tensor)
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), lead)

    @property
    def span_bytes(self) -> int:
        """The bytes from its first element to its last, gaps included."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else (last + 1) * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        return torch.empty_strided(self.shape, self.strides, device="meta").is_contiguous()

    def matches(self, other: "TensorSpec") -> bool:
        """Return whether the layouts are equal, ignoring the strides that reach no element."""
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        axes = zip(self.shape, self.strides, other.strides, strict=True)
        same_strides = all(size == 1 or ours == theirs for size, ours, theirs in axes)
        return 0 in self.shape or (same_strides and self.misalignment == other.misalignment)

    def resembles(self, other: "TensorSpec") -> bool:
        """Return whether the two have the same dtype, rank, alignment and contiguity."""
        ours, theirs = ((spec.dtype, len(spec.shape), spec.misalignment) for spec in (self, other))
        return ours == theirs and self.is_contiguous == other.is_contiguous

    def allocate(self, device: torch.device) -> torch.Tensor:
        """Return a new tensor with this layout. Its elements and its gaps are filled with `POISON`."""
        memory = torch.full([self.misalignment + self.span_bytes], POISON, dtype=torch.uint8, device=device)
        offset = self.misalignment // self.dtype.itemsize
        return memory.view(self.dtype).as_strided(self.shape, self.strides, offset)


def misalignment(tensor: torch.Tensor) -> int:
    """Return the bytes by which a tensor starts past a multiple of `WIDEST_LOAD` in its storage."""
    return int(tensor.storage_offset()) * tensor.itemsize % WIDEST_LOAD


def dtype_name(dtype: torch.dtype) -> str:
    """Return the name that files and messages use for a dtype, such as "float16"."""
    return str(dtype).removeprefix("torch.")


def is_float8(dtype: torch.dtype) -> bool:
    """Return whether a dtype is an 8-bit float. PyTorch has few operators for those."""
    return dtype.is_floating_point and dtype.itemsize == 1
