"""Memory that the judge shares with one worker. Tensors cross in it, and messages say where they lie."""

import ctypes
import mmap
import os
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import torch

_IPC_HANDLE_BYTES = 64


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


class Arena:
    """`handle` and `descriptors` let another process `open` the same bytes."""

    def __init__(self, memory: torch.Tensor, handle: bytes = b"", descriptors: tuple[int, ...] = ()) -> None:
        self.memory = memory
        self.handle = handle
        self.descriptors = descriptors

    @classmethod
    def allocate(cls, size: int, device: torch.device) -> Self:
        if device.type == "cpu":
            descriptor = os.memfd_create("arena")
            os.ftruncate(descriptor, size)
            return cls(_map_file(descriptor, size), descriptors=(descriptor,))
        # PyTorch's own IPC shares a whole allocator segment, in which the right answers might lie.
        pointer = _driver("cuMemAlloc", size)
        handle = _driver("cuIpcGetMemHandle", pointer)
        return cls(
            _map_pointer(int(pointer), size, device), ctypes.string_at(handle.getPtr(), _IPC_HANDLE_BYTES)
        )

    @classmethod
    def open(cls, size: int, device: torch.device, handle: bytes, descriptors: list[int]) -> Self:
        if device.type == "cpu":
            return cls(_map_file(descriptors[0], size), descriptors=tuple(descriptors))
        from cuda.bindings import driver

        shared = driver.CUipcMemHandle()
        ctypes.memmove(shared.getPtr(), handle, _IPC_HANDLE_BYTES)
        pointer = _driver(
            "cuIpcOpenMemHandle", shared, driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        )
        return cls(_map_pointer(int(pointer), size, device))

    def close(self) -> None:
        for descriptor in self.descriptors:
            os.close(descriptor)
        if self.memory.is_cuda:
            _driver("cuMemFree" if self.handle else "cuIpcCloseMemHandle", self.memory.data_ptr())

    def bytes_of(self, slot: Slot) -> torch.Tensor:
        return self.memory[slot.offset : slot.offset + slot.size]

    def tensor(self, slot: Slot) -> torch.Tensor:
        return self.bytes_of(slot).view(getattr(torch, slot.dtype)).as_strided(slot.shape, slot.strides)

    def holds(self, tensor: torch.Tensor) -> bool:
        return 0 <= tensor.data_ptr() - self.memory.data_ptr() < len(self.memory)


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's memory from its first element to its last, whatever its strides."""
    elements = Slot.like(tensor, 0).size // tensor.element_size()
    return tensor.as_strided([elements], [1]).view(torch.uint8)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _map_file(descriptor: int, size: int) -> torch.Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)


def _map_pointer(pointer: int, size: int, device: torch.device) -> torch.Tensor:
    interface = {"shape": (size,), "typestr": "|u1", "data": (pointer, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


def _driver(function: str, *arguments: object) -> Any:
    from cuda.bindings import driver

    torch.cuda.synchronize()  # also gives this thread the device's context
    status, *results = getattr(driver, function)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function} failed: {status!r}")
    return results[0] if results else None
