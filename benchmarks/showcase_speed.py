"""Times the showcase's winners beside PyTorch, torch.compile and the seeds, with none of the judge's code.

Each problem has a new process. They compile side by side, but tune and time one at a time.
Each prints a line of JSON, for showcase_table.py.
"""

import copy
import json
import multiprocessing
import os
import runpy
import statistics
import sys
from contextlib import suppress
from pathlib import Path
from threading import BrokenBarrierError

import torch

from evolve.problems import library

SHOWCASE = Path(__file__).parents[1] / "showcase"
CALLS = 50
PATIENCE = 110  # seconds to wait for the others to compile, so that one that hangs does not hold up all
# CUDA graphs only save launch time, which is hidden here, and would add a copy of the inputs.
COMPILED = {"compiled": "default", "autotuned": "max-autotune-no-cudagraphs"}


def contenders(name):
    """The models, all with the same weights, and their inputs."""
    path = library.locate(name)
    problem = runpy.run_path(path)
    dtype = problem["get_shapes"]("cuda")[0].get("dtype", torch.float32)
    kernels = {seed.stem: seed for seed in library.seeds_beside(path) if seed.stem != "seed_cpp"}
    kernels["winner"] = SHOWCASE / name / "best.py"
    classes = {label: runpy.run_path(file)["ModelNew"] for label, file in kernels.items()}
    models = {
        label: kind(*problem["get_init_inputs"]()).to("cuda", dtype)
        for label, kind in {"eager": problem["Model"], **classes}.items()
    }
    for label in kernels:
        models[label].load_state_dict(models["eager"].state_dict(), strict=False)
    for label, mode in COMPILED.items():
        models[label] = torch.compile(copy.deepcopy(models["eager"]), mode=mode, dynamic=False)
    with torch.device("cuda"):
        return models, cast(problem["get_inputs"](), dtype)


def cast(inputs, dtype):
    return [one.to(dtype) if one.is_floating_point() else one for one in inputs]


def tune_only_with(lock):
    from torch._inductor.runtime.benchmarking import benchmarker

    def locked(*arguments, unlocked=benchmarker.benchmark_gpu, **options):
        with lock:
            return unlocked(*arguments, **options)

    benchmarker.benchmark_gpu = locked


def median_times(models, inputs):
    """Turn about, each call from a cold L2 and queued behind a pause, so that launching does not count."""
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times = {label: [] for label in models}
    for _ in range(CALLS):
        for label, model in models.items():
            torch.cuda._sleep(2_000_000)
            flush.zero_()
            start.record()
            model(*inputs)
            end.record()
            end.synchronize()
            times[label].append(1000 * start.elapsed_time(end))
    return {label: statistics.median(found) for label, found in times.items()}


def errors(models, inputs):
    """The norm of the error over that of the float64 answer."""
    truth = copy.deepcopy(models["eager"]).double()(*cast(inputs, torch.float64))
    return {
        label: float(torch.dist(models[label](*inputs).double(), truth) / truth.norm())
        for label in ("eager", "winner")
    }


@torch.no_grad()
def measure(name, lock, all_built):
    try:
        tune_only_with(lock)
        models, inputs = contenders(name)
        for label in COMPILED:
            models[label](*inputs)
        with lock:
            for model in [*models.values()] * 3:
                model(*inputs)
            torch.cuda.synchronize()
    finally:
        with suppress(BrokenBarrierError):
            all_built.wait(PATIENCE)
    with lock:
        row = {"problem": name, "us": median_times(models, inputs), "error": errors(models, inputs)}
        print(json.dumps(row | {"hardware": torch.cuda.get_device_name()}), flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    names = sys.argv[1:] or [name for name in library.problems() if (SHOWCASE / name / "best.py").exists()]
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    spawn = multiprocessing.get_context("spawn")
    shared = spawn.RLock(), spawn.Barrier(len(names))
    processes = [spawn.Process(target=measure, args=(name, *shared)) for name in names]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
