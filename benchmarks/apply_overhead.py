"""The host time that `evolve.apply` adds to a call on its way to a kernel, on the CPU."""

import runpy
import tempfile
import timeit
from pathlib import Path

import torch

from evolve.core.records import Bench
from evolve.fitness.judge import hardware
from evolve.models import extraction
from evolve.models.applying import Kernel, Patch
from evolve.models.manifest import Subject
from evolve.models.winners import Winner
from evolve.models.workloads import Workload
from evolve.problems.library import SHIPPED

IDLE_KERNEL = """
import torch
ANSWER = torch.empty(1, 4, 16)

class ModelNew(torch.nn.Module):
    def forward(self, x, weight):
        return ANSWER
"""


def microseconds(call):
    return min(timeit.repeat(call, number=3000, repeat=15)) / 3e-3


def main():
    torch.set_grad_enabled(False)
    cpu, x = torch.device("cpu"), torch.randn(1, 4, 16)
    norm = runpy.run_path(str(SHIPPED / "models/llama.py"))["RMSNorm"](16)
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload(norm, cpu, lambda _: [x])
        [problem] = extraction.extract(workload, Subject("example", "norm"), Path(folder), 1).problems
    bench = Bench("", "cpu", "", hardware.facts(cpu), "strict", (), 1.0)
    kernel = Kernel(Winner(problem, "idle", IDLE_KERNEL, bench, 0.0), in_graphs=None)
    with Patch(norm, [kernel]).on():
        routed = microseconds(lambda: norm.forward(x))
    assert kernel.calls
    adding = microseconds(lambda: x + x)
    print(f"{routed:.1f} µs to reach a kernel; PyTorch adds two small tensors in {adding:.1f} µs")


if __name__ == "__main__":
    main()
