"""Measures the host time that an export adds to a call, at the first shape of its problem.

python export_overhead.py fast.py
"""

import sys
import timeit
from pathlib import Path

from evolve.runtime.checking import import_file, loaded_problem

CALLS = 500  # few enough for a GPU's queue

export = import_file(Path(sys.argv[1]))
with loaded_problem(export, "strict") as problem:
    shape = problem.shapes[0]
    inputs = problem.inputs(shape, seed=0)
    models = {
        "export": problem.build(export.ModelNew, shape),
        "export, frozen": problem.build(export.ModelNew, shape).freeze(),
        "kernel alone": problem.build(export.ModelNew._bundle.kernel.module.ModelNew, shape),
    }
    for name, model in models.items():
        model(*inputs)
        seconds = min(timeit.repeat(lambda model=model: model(*inputs), number=CALLS, repeat=20))
        print(f"{name}: {1e6 * seconds / CALLS:.1f} µs")
assert not export.fallbacks
