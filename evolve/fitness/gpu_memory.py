"""GPU memory that is shared through a file descriptor.

PyTorch's own IPC shares a whole allocator segment, in which the right answers might lie. A descriptor
gives one allocation and nothing else, and opening it needs no file or socket that confinement forbids.
"""

from types import SimpleNamespace
from typing import Any

import torch

from evolve.native._driver import call, driver


def create(size: int, device: torch.device) -> tuple[int, int]:
    """Allocate GPU memory. Return its file descriptor, and its size as the driver rounded it up."""
    torch.cuda.synchronize(device)  # gives this thread the device's context
    properties = driver().CUmemAllocationProp()
    properties.type = driver().CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = _as_descriptor()
    _locate(properties.location, device)
    finest = driver().CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    size += -size % call("cuMemGetAllocationGranularity", properties, finest)
    handle = call("cuMemCreate", size, properties, 0)
    try:
        return int(call("cuMemExportToShareableHandle", handle, _as_descriptor(), 0)), size
    finally:
        call("cuMemRelease", handle)


def attach(descriptor: int, size: int, device: torch.device) -> torch.Tensor:
    """Map the memory behind a file descriptor, and return it as a tensor of bytes."""
    torch.cuda.synchronize(device)
    handle = call("cuMemImportFromShareableHandle", descriptor, _as_descriptor())
    pointer = call("cuMemAddressReserve", size, 0, 0, 0)
    call("cuMemMap", pointer, size, 0, handle, 0)
    call("cuMemRelease", handle)
    access = driver().CUmemAccessDesc()
    access.flags = driver().CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    _locate(access.location, device)
    call("cuMemSetAccess", pointer, size, [access], 1)
    interface = {"shape": (size,), "typestr": "|u1", "data": (int(pointer), False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


def detach(memory: torch.Tensor) -> None:
    """Unmap the memory that `attach` returned."""
    torch.cuda.synchronize(memory.device)
    call("cuMemUnmap", memory.data_ptr(), len(memory))
    call("cuMemAddressFree", memory.data_ptr(), len(memory))


def hold_stream_until_set(flag: torch.Tensor) -> None:
    """Make work that is queued after this wait until the flag, an int32, is 1."""
    equal = driver().CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_EQ
    call("cuStreamWaitValue32", torch.cuda.current_stream().cuda_stream, flag.data_ptr(), 1, int(equal))


def _as_descriptor() -> Any:
    return driver().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def _locate(location: Any, device: torch.device) -> None:
    location.type = driver().CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    location.id = device.index
