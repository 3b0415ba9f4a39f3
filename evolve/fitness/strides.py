"""Keeps a tensor's layout, which PyTorch's copies give up wherever it has gaps or repeats."""

import torch

from evolve.fitness.arena import POISON, Slot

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
