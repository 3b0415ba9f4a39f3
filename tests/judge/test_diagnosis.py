"""What bounds a kernel, from the real tools."""

import shutil
import subprocess
import sys

import pytest
from support.judging import kernel, open_judge, problem

from evolve import native
from evolve.backends import LaunchedKernel
from evolve.core.diagnosis import describe
from evolve.core.records import Bench, Diagnosis, KernelCounters
from evolve.fitness.judge.tools import hot_lines
from evolve.fitness.protocol import Diagnose
from evolve.fitness.worker import source_lines
from evolve.fitness.worker_protocol import SourceLine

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
TRITON = """\
import triton, triton.language as tl

@triton.jit
def total(x, out):
    row = tl.load(x + tl.arange(0, 1024))
    tl.store(out, tl.sum(row))

source = triton.compiler.ASTSource(total, {"x": "*fp32", "out": "*fp32"})
built = triton.compile(source, target=triton.backends.compiler.GPUTarget("cuda", 90, 32))
open("cubin", "wb").write(built.asm["cubin"])
"""
WITH_HELPERS = """\
__device__ __forceinline__ float halved(const float* at) { return 0.5f * __ldg(at); }
__device__ __forceinline__ void role(const float* x, float* out) {
    #pragma unroll
    for (int i = 0; i < 64; i++) out[i * 32] = __sinf(x[i * 64]);
    out[-1] = halved(x - 1);
}
extern "C" __global__ void other(float* out) { out[threadIdx.x] = 1; }
extern "C" __global__ void both(const float* x, float* out) {
    out[4096] = halved(x + 8192);
    role(x + threadIdx.x, out + threadIdx.x);
}"""


def test_an_instruction_counts_for_the_line_that_calls_a_short_helper_and_inside_a_long_one(tmp_path):
    program = native.cuda(WITH_HELPERS)._program
    lines = source_lines.of_kernel(
        LaunchedKernel("both", program.binary, "kernel.cu", WITH_HELPERS), tmp_path
    )
    by_number = {line.number: line for line in lines}
    assert by_number.keys() >= {4, 5, 9} and not by_number.keys() & {1, 7}
    assert by_number[5].text == "out[-1] = halved(x - 1);"
    assert len(by_number[4].instructions) >= 3 * 64


def test_the_instructions_of_a_triton_kernel_count_for_lines_of_its_own_file(tmp_path):
    (path := tmp_path / "candidate.py").write_text(TRITON)
    subprocess.run([sys.executable, path], cwd=tmp_path, check=True, env={"HOME": str(tmp_path)})
    launched = LaunchedKernel("total", (tmp_path / "cubin").read_bytes(), path.name, TRITON)
    texts = [line.text for line in source_lines.of_kernel(launched, tmp_path)]
    assert texts[-2:] == ["row = tl.load(x + tl.arange(0, 1024))", "tl.store(out, tl.sum(row))"]


def test_samples_are_added_up_by_line_and_a_worker_cannot_put_text_of_its_own_in_a_prompt():
    stalled = "smsp__pcsamp_warps_issue_stalled_"
    row = {
        "launch__function_pcs": "1 (0: 4,096)",
        stalled + "barrier": "415 (0x1000: 100; 0x1010: 7; 0x1020: 8; 0x1030: 300; 0x1040: 0)",
        stalled + "long_scoreboard": "585 (0x1000: 200; 0x1010: 0; 0x1020: 0; 0x1030: 0; 0x1040: 385)",
    }
    texts = ["load();", "add();", "multiply();", "a recorded value"]
    lines = [SourceLine(10 + at, text, [at]) for at, text in enumerate(texts)]
    found = hot_lines.find(row, lines, "load(); add(); multiply();")
    launch = KernelCounters("scan", 1, {}, 0, 1, 1, 1, 1, "threads", {}, 0, found)
    bench = Bench("bench", "cuda", "an H100", {}, "strict", (), 1.0)
    assert describe(Diagnosis("id", "bench", (launch,)), bench)[1].split("\n  - ")[1:] == [
        "30.0% line 10, `load();`: mostly waiting for global or local memory, or for an mbarrier",
        "1.5% spread over the lines up to the next",
        "30.0% line 13, generated code: mostly waiting at barriers",
        "38.5% spread over the rest",
    ]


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
    assert "make_float4" in max(launch.hot_lines, key=lambda line: line.share).text  # it needs the load
