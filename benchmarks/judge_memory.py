"""The peak of GPU memory, all processes together, while one kernel for a softmax of 1 GiB is judged."""

import subprocess
import time

from softmax_kernels import SEED

from evolve.config import FitnessSettings
from evolve.fitness import Judge
from evolve.problems import library

POLL = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=10"]

with subprocess.Popen(POLL, stdout=subprocess.PIPE, text=True) as poller:
    try:
        began = time.monotonic()
        with Judge(library.read_problem(library.locate("softmax_fp32")), FitnessSettings(), "cuda") as judge:
            verdict = judge.evaluate(SEED.replace("BLOCK = 256", "BLOCK = 4096"))
    finally:
        poller.terminate()
    readings = [int(line) for line in poller.stdout]

assert verdict.ok, verdict.reason
print(f"{judge.bench.hardware}: correct at {verdict.time_us:.0f} µs, in {time.monotonic() - began:.0f} s")
print(f"peak of {len(readings)} readings: {max(readings)} MiB, or {max(readings) * 2**20 / 1e9:.2f} GB")
print(*verdict.notes, sep="\n")
