"""Building a GPU kernel at once, on a machine that needs no GPU."""

from pathlib import Path

import pytest

from evolve.core.records import Bench, Problem
from evolve.fitness import drafts

LIBRARY = Path(__file__).parents[2] / "kernels/rmsnorm"
PROBLEM = Problem("rmsnorm", (LIBRARY / "problem.py").read_text())
FACTS = {"architecture": "sm_90", "SMs": "132", "shared memory per block": "227 KiB"}
BENCH = Bench("bench", "cuda", "an H100", FACTS, "strict", (), 1.0)
TRITON = """\
import torch, triton, triton.language as tl
SMS = torch.cuda.get_device_properties(0).multi_processor_count

@triton.jit
def square(x, out, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.dot(tl.load(x + at), tl.load(x + at)))

class ModelNew(torch.nn.Module):
    def __init__(self, cols):
        super().__init__()

    def forward(self, x):
        assert x.is_cuda
        square[(SMS,)](x, out := torch.empty(x.shape, device="cuda"), BLOCK=64)
        return out
"""
CUDA = """\
import torch
from evolve import native
module = native.cuda('extern "C" __global__ void fill(float* out, int n) { out[threadIdx.x] = n; }')

class ModelNew(torch.nn.Module):
    def __init__(self, cols):
        super().__init__()

    def forward(self, x):
        module.fill[1, 32](out := torch.empty(x.shape, device=x.device), 7)
        x.sum().item()  # fails where there are no values, which is no fault of the kernel
        return out
"""


@pytest.mark.parametrize(("source", "finding"), [(TRITON, "warpgroup products"), (CUDA, "`fill`: ")])
def test_a_kernel_that_builds_is_described(source, finding):
    report = drafts.build(source, PROBLEM, BENCH)
    assert report.error is None
    assert finding in report.findings[0]
    assert " registers, 0 bytes of local memory" in report.findings[0]


@pytest.mark.parametrize(
    ("source", "error"),
    [
        (TRITON.replace("BLOCK=64", "BLOCK=48"), "power of 2"),
        (CUDA.replace(", 7)", ")"), "takes 2 arguments"),
    ],
    ids=["triton", "cuda"],
)
def test_an_error_that_a_gpu_would_give_is_reported(source, error):
    assert error in drafts.build(source, PROBLEM, BENCH).error


def test_a_cpu_kernel_may_allocate_with_no_device():
    matmul = LIBRARY.with_name("matmul")
    assert "torch.empty(m, n)" in (seed := (matmul / "seed_cpp.py").read_text())
    problem = Problem("matmul", (matmul / "problem.py").read_text())
    assert drafts.build(seed, problem, Bench("bench", "cpu", "a CPU", {}, "strict", (), 1.0)).error is None
