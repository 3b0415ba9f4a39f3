"""The judge's own clock: from revealing a batch of inputs to holding a sample of every output."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from evolve.fitness.arena import Arena
from evolve.fitness.judge.remote import Worker
from evolve.fitness.wire import Message

_SECONDS_TO_QUEUE = 0.1  # a kernel that waits for the GPU inside `forward` never gets all its calls queued
_HEAD_START_CYCLES = 4_000_000
_CYCLES_TO_QUEUE_A_COPY = 400_000  # on a busy host
_SECONDS_TO_POLL = 1.0


class Burst(NamedTuple):
    elapsed_us: float
    answer: Message
    seen: torch.Tensor  # `spots` when the clock stopped


def on_cpu(
    worker: Worker, request: Message, reveal: Callable[[], None], spots: torch.Tensor, limit: float
) -> Burst:
    reveal()  # the worker is stopped
    began = time.perf_counter()
    answer = worker.ask(request, limit)
    seen = spots.clone()
    return Burst((time.perf_counter() - began) * 1e6, answer, seen)


def on_gpu(
    worker: Worker,
    request: Message,
    reveal: Callable[[], None],
    spots: torch.Tensor,
    limit: float,
    arena: Arena,
    copies: int,
) -> Burst:
    """The worker queues its calls behind a flag, and sets another after them, so no host is in the timing."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    seen = spots.clone()
    worker.send(request)
    worker.pause_until_heard(_SECONDS_TO_QUEUE)
    torch.cuda._sleep(_HEAD_START_CYCLES + copies * _CYCLES_TO_QUEUE_A_COPY)  # while `reveal` queues them
    start.record()
    reveal()
    arena.go.fill_(1)
    deadline = time.monotonic() + _SECONDS_TO_POLL
    while arena.done.item() != 1 and time.monotonic() < deadline:
        pass
    answer = None if arena.done.item() == 1 else worker.answer(limit)
    seen.copy_(spots)
    end.record()
    end.synchronize()
    return Burst(start.elapsed_time(end) * 1e3, answer or worker.answer(limit), seen)
