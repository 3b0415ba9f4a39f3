"""`evolve.native` builds C++ and CUDA, and passes arguments by their declared types."""

import runpy
from pathlib import Path

import pytest
import torch

from evolve import native
from evolve.native import _cubin, _cuda

SOURCE = """
// void fill(char not_this_one)
extern "C" void fill(double* out, int a, long b, float c, const double d, bool e) {
    out[0] = a, out[1] = b, out[2] = c, out[3] = d, out[4] = e, out[5] = KNOB;
}
void mangled() {}
"""


def test_arguments_take_the_declared_types_and_knobs_become_macros():
    out = torch.zeros(6, dtype=torch.float64)
    for knob in (7, 8):
        native.cpp(SOURCE, KNOB=knob).fill(out, -1, 2**40, 3, 0.1, True)
        assert out.tolist() == [-1, 2**40, 3, 0.1, 1, knob]


def test_misuse_is_explained():
    library = native.cpp(SOURCE, KNOB=7)
    with pytest.raises(TypeError, match="takes 6 arguments, but got 1"):
        library.fill(torch.zeros(6))
    with pytest.raises(TypeError, match="argument 1 of fill is a pointer, which takes a tensor"):
        library.fill(0, 1, 2, 3, 4, 5)
    with pytest.raises(native.BuildError, match='must be declared `extern "C"`'):
        library.mangled()
    with pytest.raises(native.BuildError, match=r"kernel\.cpp:4:\d+: error: .*KNOB"):
        native.cpp(SOURCE)
    with pytest.raises(native.BuildError, match='no `extern "C"` function named absent'):
        library.absent()


def test_what_a_declared_type_would_misread_is_refused():
    library = native.cpp(
        'extern "C" void take(const float* __restrict__ x, int* at, unsigned* bits, void* any, int n) {}'
    )
    floats, ints, halves = torch.zeros(2), torch.zeros(2, dtype=torch.int32), torch.zeros(2).half()
    library.take(floats, ints, halves, floats.double(), -(2**31))
    library.take(floats.view(torch.uint8), None, ints, ints, 2**31 - 1)
    with pytest.raises(TypeError, match=r"argument 1 of take is declared `float\*`, .* torch.float64"):
        library.take(floats.double(), ints, None, None, 0)
    with pytest.raises(TypeError, match=r"argument 2 of take is declared `int\*`, .* torch.int64"):
        library.take(floats, ints.long(), None, None, 0)
    for too_large in (2**31, -(2**31) - 1):
        with pytest.raises(OverflowError, match=f"`int`, which cannot hold {too_large}"):
            library.take(floats, ints, None, None, too_large)


def test_parameters_are_those_that_the_compiler_sees():
    source = """
    typedef long count;
    #if 0
    extern "C" void gone(char c) {}
    #endif
    #define WRITE(kind) extern "C" void write_##kind(kind* out, count n) { *out = n; }
    namespace inner { WRITE(double) }
    """
    native.cpp(source).write_double(out := torch.zeros(1, dtype=torch.float64), 2**40)
    assert out.item() == 2**40


CLUSTERED = """
#include <cooperative_groups.h>
#include <cuda/barrier>
#include <cuda_bf16.h>
extern "C" __global__ void
#if PAIR
__cluster_dims__(2, 1, 1)
#endif
ranks(const __nv_bfloat16* __restrict__ x, int* __restrict__ out, const unsigned n) {
    out[blockIdx.x] = cooperative_groups::this_cluster().block_rank();
}
extern "C" __global__ void reverse(int* x, int* out) {
    x[blockIdx.x] = blockIdx.x;
    cooperative_groups::this_grid().sync();
    out[blockIdx.x] = x[gridDim.x - 1 - blockIdx.x];
}
extern "C" __global__ void follow(int* x) {
    asm volatile("griddepcontrol.wait;" ::: "memory");
    x[blockIdx.x] += 1;
}
"""


@pytest.fixture
def only_wheels(monkeypatch):
    monkeypatch.setattr(_cubin, "nvcc", lambda: None)
    monkeypatch.setenv("CUDA_HOME", "/no-toolkit")
    monkeypatch.setattr(_cuda, "_architecture", lambda: "90a")


def test_cuda_builds_with_no_toolkit_and_its_parameters_need_no_plain_declaration(only_wheels):
    assert runpy.run_path(Path(__file__).parents[1] / "kernels/matmul/seed_cuda.py")["ModelNew"]()  # mma.h
    module = native.cuda(CLUSTERED, PAIR=True)
    assert module._program.parameters("ranks") == [
        ("__nv_bfloat16", True),
        ("int", True),
        ("unsigned int", False),
    ]


@pytest.mark.gpu
def test_a_launch_takes_clusters_and_may_be_cooperative_or_dependent():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs clusters")
    x, out = (torch.zeros(16, dtype=torch.int32, device="cuda") for _ in range(2))
    native.cuda(CLUSTERED, PAIR=True).ranks[16, 1](None, out, 0)
    assert out.tolist() == [0, 1] * 8
    module = native.cuda(CLUSTERED, PAIR=False)
    for size in (4, 16):
        module.ranks[16, 1](None, out, 0, cluster=size)
        assert out.tolist() == list(range(size)) * (16 // size)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        module.reverse[16, 1](x, out, cooperative=True)
        module.follow[16, 1](out, dependent=True)
    graph.replay()
    assert out.tolist() == list(range(16, 0, -1))
    with pytest.raises(TypeError, match=r"must run `griddepcontrol\.wait`"):
        native.cuda('extern "C" __global__ void hasty() {}').hasty[1, 1](dependent=True)
    with pytest.raises(TypeError, match=r"declared `__nv_bfloat16\*`, but got a tensor of torch.float16"):
        module.ranks[16, 1](x.half(), out, 0)


# The accumulator is changed between two products of one group.
SERIALIZED = r"""
#define PRODUCT asm volatile( \
    "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;" \
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(tile))
extern "C" __global__ void hasty(float* out, long tile) {
    float d[4] = {};
    asm volatile("wgmma.fence.sync.aligned;");
    PRODUCT;
    d[0] *= out[9];
    PRODUCT;
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
    for (int i = 0; i < 4; i++) out[i] = d[i];
}
extern "C" __global__ void plain(float* out) { *out = 1; }
"""


@pytest.mark.skipif(not (_cubin.nvcc() or _cubin.nvrtc_version()), reason="needs a CUDA compiler")
def test_the_assemblers_warning_is_kept_by_kernel_even_from_the_cache(monkeypatch):
    monkeypatch.setattr(_cuda, "_architecture", lambda: "90a")
    for _ in range(2):
        monkeypatch.setattr(_cuda, "warnings", {})
        native.cuda(SERIALIZED)
        assert list(_cuda.warnings) == ["hasty"]
        assert "instructions are serialized" in _cuda.warnings["hasty"]
