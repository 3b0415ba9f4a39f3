"""Memory that the judge shares with one worker. Tensors cross in it, and messages say where they lie."""

import fcntl
import mmap
import os
from typing import Self

import torch

from evolve.fitness import gpu_memory
from evolve.tensors.strides import Slot


class Arena:
    """A block of shared memory. Another process maps the same bytes from `descriptor` and the size."""

    def __init__(self, descriptor: int, size: int, device: torch.device) -> None:
        self.descriptor = descriptor
        if device.type == "cuda":
            self.memory = gpu_memory.attach(descriptor, size, device)
        else:
            mapping = mmap.mmap(descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
            self.memory = torch.frombuffer(mapping, dtype=torch.uint8)
        # Flags for a burst. They lie in the first guard band, which a burst does not check.
        self.go, self.done = self.memory[:8].view(torch.int32)

    @classmethod
    def allocate(cls, size: int, device: torch.device) -> Self:
        """Return a new arena of at least this size."""
        if device.type == "cuda":
            return cls(*gpu_memory.create(size, device), device)
        descriptor = os.memfd_create("arena", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(descriptor, size)
        # A worker that shrank the file would crash the judge.
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        return cls(descriptor, size, device)

    def close(self) -> None:
        """Release this process's hold on the memory."""
        os.close(self.descriptor)
        if self.memory.is_cuda:
            gpu_memory.detach(self.memory)

    def bytes_of(self, slot: Slot) -> torch.Tensor:
        """Return the bytes of a slot, its gaps included."""
        return self.memory[slot.offset : slot.offset + slot.size]

    def tensor(self, slot: Slot) -> torch.Tensor:
        """Return the tensor that lies in a slot."""
        return self.bytes_of(slot).view(getattr(torch, slot.dtype)).as_strided(slot.shape, slot.strides)

    def holds(self, tensor: torch.Tensor) -> bool:
        """Return whether a tensor starts within the arena."""
        return 0 <= tensor.data_ptr() - self.memory.data_ptr() < len(self.memory)


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's memory from its first element to its last, whatever its strides."""
    elements = Slot.like(tensor, 0).size // tensor.element_size()
    return tensor.as_strided([elements], [1]).view(torch.uint8)


def synchronize(device: torch.device) -> None:
    """Wait for all queued work, if the device is a GPU."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
