"""What bounds a kernel, from the real tools."""

import shutil

import pytest
from support.judging import kernel, open_judge, problem

from evolve.core.diagnosis import describe
from evolve.fitness.protocol import Diagnose

CPP = '''
from evolve import native
library = native.cpp(r"""
extern "C" void twice(const float* __restrict__ x, float* __restrict__ out, long n) {
    for (long easy = 0; easy < n; ++easy) out[easy] = 2 * x[easy];
    for (long chained = 1; chained < n; ++chained) out[chained] += 0.5f * out[chained - 1];
}""")
'''
CUDA = '''
from evolve import native
module = native.cuda(r"""
extern "C" __global__ void twice(const float4* x, float4* out) {
    float4 v = x[blockIdx.x * 256 + threadIdx.x];
    out[blockIdx.x * 256 + threadIdx.x] = make_float4(2 * v.x, 2 * v.y, 2 * v.z, 2 * v.w);
}""")
'''


def test_on_the_cpu_it_has_the_vectorisers_word_on_each_loop_and_the_bench_has_plain_times():
    source = kernel("library.twice(x, out := torch.empty_like(x), x.numel())\nreturn out", top=CPP)
    with open_judge(problem("return 2 * x", "torch.randn(64, 64)"), "cpu") as judge:
        diagnosis, bench = judge.ask(Diagnose(source, 0)), judge.bench
    easy, chained = diagnosis.loops
    assert "easy < n" in easy and "not vectorized" not in easy
    assert "chained < n" in chained and "not vectorized" in chained
    assert "vector arithmetic" in describe(diagnosis, bench)[0]
    assert bench.empty_call_us > 0 and bench.shapes[0].cold_read_us > 0
    assert bench.facts["instruction sets"]


@pytest.mark.gpu
def test_on_a_gpu_a_streaming_kernel_is_bound_by_dram_or_the_lack_of_counters_is_explained():
    forward = "module.twice[x.numel() // 1024, 256](x, out := torch.empty_like(x))\nreturn out"
    with open_judge(problem("return 2 * x", "torch.randn(8192, 4096)"), "cuda") as judge:
        diagnosis, bench = judge.ask(Diagnose(kernel(forward, top=CUDA), 0)), judge.bench
    assert diagnosis.instructions["wide loads"] == 1
    if not shutil.which("ncu") or "forbids" in (diagnosis.missing or ""):
        pytest.skip(diagnosis.missing)
    [launch] = diagnosis.counters
    assert launch.dram_read_bytes == pytest.approx(8192 * 4096 * 4, rel=0.05)
    assert (launch.name, launch.blocks) == ("twice", 32768)
    assert "is bound by DRAM" in describe(diagnosis, bench)[0]
