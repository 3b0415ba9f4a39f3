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
    with pytest.raises(TypeError, match="a tensor for each pointer"):
        library.fill(0, 1, 2, 3, 4, 5)
    with pytest.raises(native.BuildError, match='must be declared `extern "C"`'):
        library.mangled()
    with pytest.raises(native.BuildError, match=r"kernel\.cpp:4:\d+: error: .*KNOB"):
        native.cpp(SOURCE)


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
