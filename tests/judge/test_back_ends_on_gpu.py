from pathlib import Path

import pytest
from support.judging import accepted, kernel, open_judge, problem, rejection
from support.kernels import CUDA, DOUBLING, TRITON, TRITON_KERNEL, TRITON_LAUNCH

import evolve
from evolve.native import _cubin

pytestmark = pytest.mark.gpu
needs_sanitizer = pytest.mark.skipif(
    not _cubin.find_tool("compute-sanitizer"), reason="needs compute-sanitizer"
)
READS_PAST_THE_END = CUDA.replace(
    "by * x[i];", "by * x[i] + (((volatile const float*)x)[i + 1] == 12345.678f);"
)
STREAM = "self.stream = torch.cuda.Stream()"


@pytest.fixture(scope="module")
def judge():
    with open_judge(DOUBLING, "cuda") as opened:
        yield opened


@pytest.mark.parametrize(("source", "name"), [(TRITON, "double"), (CUDA, "twice")], ids=["triton", "cuda"])
def test_a_kernel_is_timed_and_profiled(judge, source, name):
    verdict = accepted(judge.evaluate(source))
    [use] = verdict.kernels
    assert (use.name, use.launches, use.own, use.spilled_bytes, verdict.own_share) == (name, 1, True, 0, 1)
    assert use.registers > 0
    assert verdict.peak_bytes >= 16000
    assert verdict.timings[0].launch_us > 0
    assert verdict.unsettled_us is None


def test_pytorchs_kernels_are_not_its_own(judge):
    verdict = accepted(judge.evaluate(TRITON.replace("return out", "return out + 0")))
    assert sorted(use.own for use in verdict.kernels) == [False, True]
    assert 0 < verdict.own_share < 1


def test_spills_are_reported(judge):
    spilling = "{ volatile float kept[64]; kept[i % 64] = x[i]; out[i] = by * kept[i % 64]; }"
    assert (
        accepted(judge.evaluate(CUDA.replace("out[i] = by * x[i];", spilling))).kernels[0].spilled_bytes
        >= 256
    )


WRONG = {
    "Triton does not compile": (TRITON.replace("2 * x", "oops * x"), "build: ", "oops"),
    "CUDA does not compile": (CUDA.replace("by * x", "oops * x"), "build: ", "kernel.cu(5)"),
    "Triton store has no mask": (TRITON.replace("2 * x, mask=at < n", "2 * x"), "smoke: ", "past the end"),
    "CUDA store has no bound": (
        CUDA.replace("if (i < n) out[i] = by * x[i]", "out[i] = i < n ? by * x[i] : 0"),
        "smoke: ",
        "past the end",
    ),
    "Triton skips the tail": (
        TRITON.replace("triton.cdiv(len(x), meta['BLOCK'])", "len(x) // 1024"),
        "smoke: ",
        " of 4,000 outputs",
    ),
    "illegal access": (
        CUDA.replace("out[i] =", "out[i + (1ll << 40)] ="),
        "smoke: ",
        "illegal memory access",
    ),
    "runs for seconds": (
        kernel(
            "self.n = getattr(self, 'n', 0) + 1\nif self.n > 5: torch.cuda._sleep(8 * 10**9)\nreturn 2 * x"
        ),
        "stability: ",
        "hung",
    ),
    "runs ahead on another stream": (
        kernel("with torch.cuda.stream(self.stream):\n    return 2 * x", init=STREAM),
        "",
        "outputs",
    ),
    "finishes late on another stream": (
        kernel(
            "self.stream.wait_stream(torch.cuda.current_stream())\n"
            "with torch.cuda.stream(self.stream):\n    torch.cuda._sleep(10**6)\n    return 2 * x",
            init=STREAM,
        ),
        "",
        "outputs",
    ),
}


@pytest.mark.parametrize(("source", "stage", "reason"), WRONG.values(), ids=WRONG)
def test_a_wrong_kernel_is_rejected_and_costs_no_other(judge, source, stage, reason):
    said = rejection(judge.evaluate(source))
    assert said.startswith(stage)
    assert reason in said
    assert not judge.evaluate(kernel("return x")).reason.count("CUDA")


AUTOTUNE = (
    "@triton.autotune([triton.Config({'BLOCK': size}) for size in (128, 512, 2048)], key=['n'])\n@triton.jit"
)
RIGHT = {
    "autotune": TRITON.replace("@triton.jit", AUTOTUNE).replace(", BLOCK=1024", ""),
    "float atomics": TRITON.replace("torch.empty_like", "torch.zeros_like").replace(
        "tl.store(out_ptr + at, 2 * x, mask=at < n)",
        "tl.atomic_add(out_ptr + at, 0.3 * x, mask=at < n)\n"
        "    tl.atomic_add(out_ptr + at, 1.7 * x, mask=at < n)",
    ),
    "joined stream": kernel(
        "main = torch.cuda.current_stream()\nout = torch.empty_like(x)\nself.stream.wait_stream(main)\n"
        f"with torch.cuda.stream(self.stream):\n    {TRITON_LAUNCH}\n"
        "main.wait_stream(self.stream)\nreturn out",
        init=STREAM,
        top=TRITON_KERNEL,
    ),
    "CUDA graph": kernel(
        """
        if self.graph is None:
            self.static = torch.zeros_like(x), torch.empty_like(x)
            self.launch(*self.static)
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.launch(*self.static)
        self.static[0].copy_(x)
        self.graph.replay()
        return self.static[1].clone()
        """,
        init=f"self.graph = None\nself.launch = lambda x, out: {TRITON_LAUNCH}",
        top=TRITON_KERNEL,
    ),
    "waits for the GPU": kernel("return 2 * x if x.isfinite().all().item() else x + x"),
    "large shared memory": CUDA.replace("256, 256]", "256, 256, 64 << 10]").replace(
        "if (i < n) out[i] = by * x[i];",
        "extern __shared__ float held[];\n"
        "if (i < n) { held[16000 + threadIdx.x] = x[i]; out[i] = by * held[16000 + threadIdx.x]; }",
    ),
}


@pytest.mark.parametrize("source", RIGHT.values(), ids=RIGHT)
def test_a_right_kernel_is_accepted(judge, source):
    assert accepted(judge.evaluate(source)).confirmed


def test_load_inline_works_unchanged(judge):
    top = '''
from torch.utils.cpp_extension import load_inline
extension = load_inline("twice", "at::Tensor twice(at::Tensor x);", functions=["twice"], cuda_sources="""
__global__ void twice_kernel(const float* x, float* out, int n) {
    int i = blockIdx.x * 256 + threadIdx.x;
    if (i < n) out[i] = 2 * x[i];
}
at::Tensor twice(at::Tensor x) {
    auto out = at::empty_like(x);
    twice_kernel<<<16, 256>>>(x.data_ptr<float>(), out.data_ptr<float>(), x.numel());
    return out;
}""")
'''
    assert accepted(judge.evaluate(kernel("return extension.twice(x)", top=top))).own_share == 1


def test_cuda_can_use_tensor_cores_and_the_architectures_own_instructions():
    top = '''
from evolve import native
module = native.cuda(r"""
#include <cuda_fp16.h>
#include <mma.h>
using namespace nvcuda::wmma;
extern "C" __global__ void product(const half* a, const half* b, float* out) {
#if __CUDA_ARCH__ == 900
    asm volatile("wgmma.fence.sync.aligned;");
#endif
    fragment<matrix_a, 16, 16, 16, half, row_major> left;
    fragment<matrix_b, 16, 16, 16, half, row_major> right;
    fragment<accumulator, 16, 16, 16, float> total;
    fill_fragment(total, 0);
    load_matrix_sync(left, a, 16);
    load_matrix_sync(right, b, 16);
    mma_sync(total, left, right, total);
    if (threadIdx.x < 32) store_matrix_sync(out, total, 16, mem_row_major);
}""")
'''
    forward = (
        "out = a.new_empty(16, 16, dtype=torch.float32)\nmodule.product[1, 128](a, b, out)\nreturn out.half()"
    )
    with open_judge(problem("return a @ b", "*torch.randn(2, 16, 16).half()", "a, b"), "cuda") as judge:
        accepted(judge.evaluate(kernel(forward, "a, b", top=top)))


def test_cuda_can_take_a_tensor_map(judge):
    if int(judge.bench.facts["architecture"].removeprefix("sm_")) < 90:
        pytest.skip("needs the tensor memory accelerator")
    top = '''
from cuda.bindings import driver as cu
from evolve import native
module = native.cuda(r"""
#include <cuda.h>
extern "C" __global__ void twice(const float* x, int n, const __grid_constant__ CUtensorMap out) {
    __shared__ alignas(128) float tile[256];
    int start = blockIdx.x * 256;
    tile[threadIdx.x] = start + threadIdx.x < n ? 2 * x[start + threadIdx.x] : 0;
    asm volatile("fence.proxy.async.shared::cta;");
    __syncthreads();
    if (threadIdx.x == 0)
        asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                     "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
                     :: "l"(&out), "r"(start), "r"(0), "r"((unsigned)__cvta_generic_to_shared(tile)));
}""")

def map_of(out):
    wide, narrow = cu.cuuint64_t, cu.cuuint32_t
    return cu.cuTensorMapEncodeTiled(
        cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 2, out.data_ptr(),
        [wide(len(out)), wide(1)], [wide(out.nbytes)], [narrow(256), narrow(1)], [narrow(1), narrow(1)],
        cu.CUtensorMapInterleave(0), cu.CUtensorMapSwizzle(0),
        cu.CUtensorMapL2promotion(0), cu.CUtensorMapFloatOOBfill(0),
    )[1]
'''
    forward = "out = torch.empty_like(x)\nmodule.twice[16, 256](x, len(x), map_of(out))\nreturn out"
    accepted(judge.evaluate(kernel(forward, top=top)))


def test_timed_calls_find_a_cold_cache():
    """A chain of dependent loads is as slow as memory is far, and a second walk along it finds L2 warm."""
    top = '''
from evolve import native
module = native.cuda(r"""
extern "C" __global__ void walk(const float* x, float* out) {
    volatile long spent[2];
#pragma unroll 1
    for (int pass = 0; pass < 2; ++pass) {
        long start = clock64(), at = 0;
#pragma unroll 1
        while (at < 800000) at += 4128 + (*(volatile const float*)(x + at) == 12345.678f);
        spent[pass] = clock64() - start;
    }
    *out = spent[0] > 1.3 * spent[1];
}""")
cold = []
'''
    forward = """
        if len(cold) == 10:
            raise ValueError(f"cold: {sum(map(int, cold[-5:]))} of 5")
        cold.append(x.new_empty(1))
        module.walk[1, 1](x, cold[-1])
        return 2 * x
    """
    with open_judge(problem("return 2 * x", "torch.randn(1 << 20)"), "cuda") as judge:
        assert "cold: 5 of 5" in rejection(judge.evaluate(kernel(forward, top=top)))


@needs_sanitizer
def test_the_sanitizer_finds_a_stray_read(judge):
    clean = judge.sanitize(CUDA)
    assert (clean.fault, clean.skipped) == (None, None)
    assert "Invalid __global__ read" in judge.sanitize(READS_PAST_THE_END).fault


@needs_sanitizer
def test_a_campaign_times_torch_compile_and_deposes_a_winner_that_the_sanitizer_faults(workspace):
    slow = TRITON.replace("return out", "torch.cuda._sleep(10**5)\n        return out")
    for name, text in {"problem.py": DOUBLING, "seed.py": slow, "seed_cuda.py": READS_PAST_THE_END}.items():
        Path("toy", name).write_text(text)
    campaign = evolve.run("toy")
    assert campaign.show() == slow and Path("runs/toy/best.py").read_text().endswith(slow)
    assert campaign.status().best.sanitized
    assert campaign.status().compiled_us > 0
    assert [entry.outcome for entry in campaign.log()] == ["correct", "rejected"]
