"""Shares out the device's memory between the judge and its workers."""

import os
from dataclasses import dataclass

import torch

from evolve.fitness.judge import hardware

_MOST_WORKERS = 12
_IDLE_WORKER_BYTES = 1 << 30  # a CUDA context, and the buffer that flushes L2


@dataclass(frozen=True)
class Capacity:
    """How many workers fit on the device, and the memory of each."""

    workers: int  # candidates that are judged at once
    memory_share: float  # of the GPU, that one worker's PyTorch may allocate


def spare_bytes(device: torch.device) -> int:
    """Return the memory that the judge may fill with cached cases. A burst may take as much again."""
    return (
        hardware.free_bytes(device) // 8
        if device.type == "cuda"
        else min(hardware.free_bytes(device) // 8, 1 << 30)
    )


def plan(device: torch.device, largest_bytes: int, workers: int | None) -> Capacity:
    """Return how many workers fit. Run the references first, since their peak shows what a call needs."""
    if device.type == "cpu":
        return Capacity(workers or 1, 1.0)  # a build would disturb a timing
    peak = torch.cuda.max_memory_allocated(device)
    kept = torch.cuda.memory_allocated(device)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    room = max(free - (peak - kept) - spare_bytes(device), free // 4)
    each = _IDLE_WORKER_BYTES + 2 * largest_bytes + (peak - kept) // 2
    # A would-be elite has the workers of the incumbent and the seed beside it, but few do at once.
    workers = workers or max(1, min(_MOST_WORKERS, len(os.sched_getaffinity(0)) - 2, room // (2 * each)))
    return Capacity(workers, room / workers / total)
