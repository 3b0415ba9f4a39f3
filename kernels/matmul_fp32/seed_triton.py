"""One program for each tile of the result, which it sums along k."""

import torch
import triton
import triton.language as tl
from torch import nn

BLOCK_M = 64  # tune: 32, 64, 128
BLOCK_N = 64  # tune: 32, 64, 128
BLOCK_K = 32  # tune: 16, 32, 64
WARPS = 4  # tune: 4, 8
STAGES = 2  # tune: 2, 3, 4


@triton.jit
def matmul_kernel(
    a_ptr, b_ptr, out_ptr, m, k, n, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
):
    rows = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    cols = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, k, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        a = tl.load(a_ptr + rows * k + inner[None, :], mask=(rows < m) & (inner[None, :] < k), other=0)
        b = tl.load(b_ptr + inner[:, None] * n + cols, mask=(inner[:, None] < k) & (cols < n), other=0)
        total = tl.dot(a, b, total, input_precision="ieee")
    tl.store(out_ptr + rows * n + cols, total, mask=(rows < m) & (cols < n))


class ModelNew(nn.Module):
    def forward(self, a, b):
        a, b = a.contiguous(), b.contiguous()
        (m, k), n = a.shape, b.shape[1]
        out = torch.empty(m, n, dtype=a.dtype, device=a.device)
        grid = (triton.cdiv(m, BLOCK_M), triton.cdiv(n, BLOCK_N))
        matmul_kernel[grid](a, b, out, m, k, n, BLOCK_M, BLOCK_N, BLOCK_K, num_warps=WARPS, num_stages=STAGES)
        return out
