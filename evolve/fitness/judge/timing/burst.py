"""Times a burst of calls by the judge's own clock: from writing the inputs to sampling every output."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from evolve.fitness.arena import Arena
from evolve.fitness.judge.remote.worker import Worker
from evolve.fitness.worker_protocol import Descriptions, RunBurst

_SECONDS_TO_QUEUE = 0.1  # a kernel that waits for the GPU inside `forward` never gets all its calls queued
_HEAD_START_CYCLES = 4_000_000
_CYCLES_TO_QUEUE_A_COPY = 400_000  # on a busy host
_SECONDS_TO_POLL = 1.0


class BurstResult(NamedTuple):
    """A burst's time, and what the worker delivered."""

    elapsed_us: float
    outputs: list[Descriptions]
    seen: torch.Tensor  # the values of `probes` when the clock stopped


def on_cpu(
    worker: Worker, command: RunBurst, write_inputs: Callable[[], None], probes: torch.Tensor, limit: float
) -> BurstResult:
    """Time a burst by the wall clock. `probes` is a sparse view of the arena, which is read at the end."""
    write_inputs()  # the worker is stopped
    began = time.perf_counter()
    outputs = worker.ask(command, limit)
    seen = probes.clone()
    return BurstResult((time.perf_counter() - began) * 1e6, outputs, seen)


def on_gpu(
    worker: Worker,
    command: RunBurst,
    write_inputs: Callable[[], None],
    probes: torch.Tensor,
    limit: float,
    arena: Arena,
    copies: int,
) -> BurstResult:
    """Time a burst by CUDA events.

    The worker queues its calls behind a flag, and sets another after them, so no host time is counted.
    """
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    seen = probes.clone()
    worker.send(command)
    worker.wait_for_message(_SECONDS_TO_QUEUE)
    torch.cuda._sleep(_HEAD_START_CYCLES + copies * _CYCLES_TO_QUEUE_A_COPY)  # time to queue them
    start.record()
    write_inputs()
    arena.go.fill_(1)
    deadline = time.monotonic() + _SECONDS_TO_POLL
    while arena.done.item() != 1 and time.monotonic() < deadline:
        pass
    outputs = None if arena.done.item() == 1 else worker.result_of(command, limit)
    seen.copy_(probes)
    end.record()
    end.synchronize()
    elapsed_us = start.elapsed_time(end) * 1e3
    return BurstResult(elapsed_us, worker.result_of(command, limit) if outputs is None else outputs, seen)
