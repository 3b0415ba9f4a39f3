"""Times an export with the judge's stopwatch, for the benchmark beside it."""

from collections.abc import Mapping
from functools import partial
from statistics import median
from types import ModuleType

import torch

from evolve.core.records import Precision
from evolve.fitness import precision
from evolve.fitness.arena import synchronize
from evolve.fitness.worker.stopwatch import CpuStopwatch, GpuStopwatch
from evolve.problems.loading import LoadedProblem
from evolve.problems.shapes import ShapeSpec
from evolve.runtime.checking import loaded_problem
from evolve.tensors import weights

_WARM_CALLS, _TIMED_CALLS = 3, 30


def compare(
    export: ModuleType, setting: Precision, recorded_us: Mapping[str, float], *, compile: bool
) -> bool:
    """Print each timed shape's medians. Return whether every call of the export reached the kernel."""
    with loaded_problem(export, setting) as problem:
        gpu = problem.device.type == "cuda"
        device = torch.cuda.get_device_name() if gpu else "CPU"
        print(f"{device}, PyTorch {torch.__version__}, cold cache, frozen weights")
        for shape in (shape for shape in problem.shapes if shape.weight):
            print(f"\n{shape.label}: the kernel took {recorded_us[shape.label]:,.1f} µs in its campaign")
            times = _time(_build_models(export, problem, shape, compile=compile), problem, shape, setting)
            for name, (time_us, launch_us) in times.items():
                launch = f"   launching takes the host {launch_us:,.1f} µs" if gpu else ""
                gain = (
                    "" if name == "export" else f"the export is {time_us / times['export'][0]:.2f}× as fast"
                )
                print(f"  {name:<14}{time_us:>10,.1f} µs   {gain:<30}{launch}".rstrip())
    for reason, calls in export.fallbacks.items():
        print(f"\n{calls} calls of the export did not reach the kernel: {reason}")
    return not export.fallbacks


def _build_models(
    export: ModuleType, problem: LoadedProblem, shape: ShapeSpec, *, compile: bool
) -> dict[str, torch.nn.Module]:
    """Build the models to compare, all with the same weights."""
    classes = {"export": export.ModelNew, "PyTorch": problem.model_class}
    if seed := export.ModelNew._bundle.seed:
        classes["seed"] = seed.module.ModelNew
    if compile:
        classes["torch.compile"] = problem.model_class
    models = {name: problem.build(model_class, shape) for name, model_class in classes.items()}
    for model in models.values():
        weights.copy_into(model, weights.named(models["PyTorch"]), list(weights.learned(models["PyTorch"])))
    models["export"].freeze()  # type: ignore[operator]
    if compile:
        models["torch.compile"].compile(dynamic=False)
    return models


def _time(
    models: dict[str, torch.nn.Module], problem: LoadedProblem, shape: ShapeSpec, setting: Precision
) -> dict[str, tuple[float, float]]:
    """Return each model's median time and launch time. Calls are interleaved, so that drift is shared."""
    device, nothing = problem.device, torch.zeros(8, dtype=torch.uint8, device=problem.device)
    watches = {name: GpuStopwatch(device) if device.type == "cuda" else CpuStopwatch() for name in models}
    readings: dict[str, list[dict[str, float]]] = {name: [] for name in models}
    first = problem.inputs(shape, 0)
    for seed in range(_WARM_CALLS + _TIMED_CALLS):
        for name, model in models.items():
            mode = setting if type(model) is problem.model_class else "strict"
            inputs = problem.with_fixed(problem.inputs(shape, seed), first)
            call = partial(precision.run_eager, model, inputs, mode, device)
            watches[name].run(call, nothing)
            synchronize(device)
            readings[name].append(watches[name].read())
    return {
        name: (
            median(reading["time_us"] for reading in found),
            median(reading["launch_us"] for reading in found),
        )
        for name, everything in readings.items()
        if (found := everything[_WARM_CALLS:])
    }
