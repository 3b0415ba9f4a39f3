"""Judges honest kernels on a CPU that other processes keep loading and leaving.

The reference, as its own candidate, should stay near 1×. No C++ kernel's time should stay unsettled.
"""

import itertools
import multiprocessing
import os
import random
import sys
import time

from evolve.config import FitnessSettings
from evolve.core.knobs import Knobs
from evolve.fitness import Judge
from evolve.problems import library


def load():
    while True:
        until = time.monotonic() + random.uniform(0.2, 4)
        while time.monotonic() < until:
            pass
        time.sleep(random.uniform(0.2, 4))


count = int(sys.argv[1]) if sys.argv[1:] else 13
for _ in os.sched_getaffinity(0):
    multiprocessing.Process(target=load, daemon=True).start()
path = library.locate("softmax")
problem, knobs = library.read_problem(path), Knobs(path.with_name("seed_cpp.py").read_text())
settings = itertools.cycle(itertools.product(*(knob.choices for knob in knobs.knobs)))
with Judge(problem, FitnessSettings(), "cpu") as judge:
    copies = [judge.evaluate(f"{problem.source}\nModelNew = Model\n") for _ in range(count)]
    kernels = [judge.evaluate(knobs.set_to(next(settings))) for _ in range(count)]

print(judge.bench.hardware)
print("The reference over itself:", *(f"{verdict.speedup:.2f}" for verdict in copies))
print("Over eager's time at the start:", *(f"{judge.bench.eager_us / copy.time_us:.2f}" for copy in copies))
print(
    f"{sum(bool(verdict.unsettled_us) for verdict in copies + kernels)} of {2 * count} times stay unsettled"
)
