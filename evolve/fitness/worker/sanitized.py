"""Runs a candidate once, as the program that compute-sanitizer watches. Its arguments come on stdin."""

import os
import sys
from pathlib import Path

import msgpack
import torch

from evolve.core.records import Precision
from evolve.fitness import confinement, precision
from evolve.fitness.worker.session import FILE_NAME
from evolve.problems import user_code
from evolve.problems.loading import LoadedProblem
from evolve.problems.samples import decode_samples
from evolve.tensors import weights


def main(
    problem: str, source: str, device: str, setting: Precision, folder: str, samples: bytes | None
) -> None:
    readable = confinement.paths.readable()
    confinement.move_into(Path(folder))
    precision.configure(setting, torch.device(device))
    torch.zeros(1, device=device)  # the sanitizer attaches now, by ways that confinement closes
    confinement.confine(Path(folder), readable, gpu=True)
    loaded = LoadedProblem(
        problem, Path(folder), torch.device(device), samples=decode_samples(samples) if samples else None
    )
    candidate = user_code.load(source, Path(folder, FILE_NAME)).ModelNew
    for shape in loaded.shapes + loaded.ranges.ends():
        reference, model = loaded.build(loaded.model_class, shape), loaded.build(candidate, shape)
        weights.copy_into(model, weights.named(reference), list(weights.learned(reference)))
        model(*loaded.inputs(shape, seed=0))
        torch.cuda.synchronize()


if __name__ == "__main__":
    request = msgpack.unpackb(sys.stdin.buffer.read())
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    main(**request)
