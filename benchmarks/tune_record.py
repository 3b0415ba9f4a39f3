"""Times every setting of the kernels in tuning/ on a GPU, into one CSV file for each in the given folder."""

import csv
import itertools
import multiprocessing
import random
import runpy
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch
import triton.testing

from evolve.core.knobs import Knobs

KERNELS = Path(__file__).with_name("tuning")


@cache
def case(kernel):
    module = runpy.run_path(str(kernel))
    inputs = module["inputs"]()
    return inputs, module["reference"](*inputs).float()


def works(kernel, variant):
    """Also leaves the build in Triton's cache."""
    inputs, expected = case(kernel)
    try:
        out = runpy.run_path(variant)["run"](*inputs)
    except (triton.TritonError, RuntimeError):
        return False
    return bool((out - expected).norm() < 0.01 * expected.norm())


def time_us(kernel, variant):
    run, (inputs, _) = runpy.run_path(variant)["run"], case(kernel)
    return round(1000 * triton.testing.do_bench(lambda: run(*inputs), 3, 15, return_mode="median"), 2)


def record(kernel, scratch, pool, out):
    knobs = Knobs(kernel.read_text())
    settings = list(itertools.product(*(knob.choices for knob in knobs.knobs)))
    variants = [f"{scratch}/{kernel.stem}_{number}.py" for number in range(len(settings))]
    for variant, setting in zip(variants, settings, strict=True):
        Path(variant).write_text(knobs.set_to(setting))
    checks = pool.starmap(works, [(kernel, variant) for variant in variants], chunksize=1)
    working = list(itertools.compress(variants, checks))
    random.Random(0).shuffle(working)  # so that a drift of the clock favours no value of a knob
    times = {variant: time_us(kernel, variant) for variant in working}
    with (out / f"{kernel.stem}.csv").open("w") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow([*(knob.name for knob in knobs.knobs), "time_us"])
        table.writerows([*one, times.get(variant)] for one, variant in zip(settings, variants, strict=True))
    print(f"{kernel.stem}: {len(times)} of {len(settings)} settings work; the best {min(times.values())} µs")


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    with tempfile.TemporaryDirectory() as scratch, multiprocessing.get_context("spawn").Pool(15) as pool:
        for kernel in sorted(KERNELS.glob("*.py")):
            record(kernel, scratch, pool, Path(sys.argv[1]))
