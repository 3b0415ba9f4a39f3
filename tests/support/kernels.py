"""Real kernels that double a vector, in each back end."""

from support.clock import CLOCK
from support.judging import kernel, problem

DOUBLING = problem("return 2 * x", "torch.randn(4000)")
_OUT = "out = torch.empty_like(x)\n{}\nreturn out"

TRITON_KERNEL = """
import triton
import triton.language as tl

@triton.jit
def double(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n)
    tl.store(out_ptr + at, 2 * x, mask=at < n)
"""
TRITON_LAUNCH = "double[lambda meta: (triton.cdiv(len(x), meta['BLOCK']),)](x, out, len(x), BLOCK=1024)"
TRITON = kernel(_OUT.format(TRITON_LAUNCH), top=TRITON_KERNEL)

CUDA = kernel(
    _OUT.format("module.twice[(len(x) + 255) // 256, 256](x, out, len(x), 2)"),
    top='''
from evolve import native
module = native.cuda(r"""
#include <cstdint>
extern "C" __global__ void __launch_bounds__(256) twice(const float* x, float* out, int64_t n, float by) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = by * x[i];
}
""")
''',
)

CPP = kernel(
    _OUT.format("library.twice(x, out, len(x))"),
    top='''
from evolve import native
library = native.cpp(r"""
extern "C" void twice(float* x, float* out, long n) {
#pragma omp parallel for simd
    for (long i = 0; i < n; ++i) out[i] = 2 * x[i];
}
""")
''',
)


def taking(seconds):
    """Return a kernel that doubles its input, and claims this time. `seconds` may be an expression in `x`."""
    return kernel(f"take({seconds})\nreturn 2 * x", top=CLOCK)
