"""Runs a candidate once, as the program that compute-sanitizer watches. Its arguments come on stdin."""

import os
import sys
from pathlib import Path

import msgspec
import torch

from evolve.fitness import confinement, precision
from evolve.fitness.worker.session import FILE_NAME
from evolve.fitness.worker_protocol import SanitizerJob
from evolve.problems import user_code
from evolve.problems.loading import LoadedProblem
from evolve.problems.samples import decode_samples
from evolve.tensors import weights


def main(job: SanitizerJob) -> None:
    """Call the candidate at each listed shape, and at the ends of each range."""
    folder, device = Path(job.folder), torch.device(job.session.device)
    readable = confinement.paths.readable()
    confinement.move_into(folder)
    precision.configure(job.session.precision, device)
    torch.zeros(1, device=device)  # the sanitizer attaches now, by ways that confinement closes
    confinement.confine(folder, readable, gpu=True)
    loaded = LoadedProblem(
        job.session.problem, folder, device, samples=decode_samples(job.samples) if job.samples else None
    )
    candidate = user_code.load(job.source, folder / FILE_NAME).ModelNew
    for shape in loaded.shapes + loaded.ranges.ends():
        reference, model = loaded.build(loaded.model_class, shape), loaded.build(candidate, shape)
        weights.copy_into(model, weights.named(reference), list(weights.learned(reference)))
        model(*loaded.inputs(shape, seed=0))
        torch.cuda.synchronize()


if __name__ == "__main__":
    job = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=SanitizerJob)
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    main(job)
