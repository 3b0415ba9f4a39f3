"""Runs a candidate as the program that compute-sanitizer or Nsight Compute watches.

Its standard input is a socket to the judge.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from evolve.fitness import confinement, precision
from evolve.fitness.wire import Channel
from evolve.fitness.worker.session import FILE_NAME
from evolve.fitness.worker_protocol import WatchedJob
from evolve.problems import user_code
from evolve.problems.loading import LoadedProblem
from evolve.problems.samples import decode_samples
from evolve.problems.shapes import ShapeSpec
from evolve.tensors import weights

_CALLS_TO_WARM = 2


def main(judge: Channel) -> None:
    """Profile one warm call, or for the sanitizer, call at each listed shape and the ends of each range."""
    judge.send(None)  # the imports are done, so the judge takes the device lock
    job: WatchedJob = judge.receive(WatchedJob)
    judge.close()
    folder, device = Path(job.folder), torch.device(job.session.device)
    readable = confinement.paths.readable()
    confinement.move_into(folder)
    precision.configure(job.session.precision, device)
    scrap = torch.zeros(1, device=device)  # the tool attaches now, by ways that confinement closes
    if job.profiled_shape is not None:
        _profile(scrap.zero_)  # it loads the rest of itself at its first kernel
    confinement.confine(folder, readable, gpu=True, counters=job.profiled_shape is not None)
    problem = LoadedProblem(
        job.session.problem, folder, device, samples=decode_samples(job.samples) if job.samples else None
    )
    candidate = user_code.load(job.source, folder / FILE_NAME).ModelNew
    if job.profiled_shape is None:
        for shape in problem.shapes + problem.ranges.ends():
            _bind(problem, candidate, shape)()
            torch.cuda.synchronize()
    else:
        call = _bind(problem, candidate, problem.shapes[job.profiled_shape])
        for _ in range(_CALLS_TO_WARM):
            call()
        _profile(call)


def _bind(problem: LoadedProblem, candidate: type[torch.nn.Module], shape: ShapeSpec) -> Callable[[], object]:
    reference, model = problem.build(problem.model_class, shape), problem.build(candidate, shape)
    weights.copy_into(model, weights.named(reference), list(weights.learned(reference)))
    return partial(model, *problem.inputs(shape, seed=0))


def _profile(call: Callable[[], object]) -> None:
    with torch.cuda.profiler.profile():
        call()
        torch.cuda.synchronize()


if __name__ == "__main__":
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    main(Channel.from_stdin())
