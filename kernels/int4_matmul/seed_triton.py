"""One program for each tile of the result. It dequantises one group of the weights at a time."""

import torch
import triton
import triton.language as tl
from torch import nn

BLOCK_M = 16  # tune: 16, 32, 64
BLOCK_N = 32  # tune: 16, 32, 64, 128
WARPS = 4  # tune: 2, 4, 8
STAGES = 3  # tune: 2, 3, 4


@triton.jit
def matmul_kernel(
    x_ptr,
    packed_ptr,
    zeros_ptr,
    scales_ptr,
    out_ptr,
    m,
    k,
    n,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    rows = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for group in range(k // GROUP):
        x = tl.load(x_ptr + rows * k + group * GROUP + tl.arange(0, GROUP)[None, :], mask=rows < m, other=0)
        pairs = cols[:, None] * (k // 2) + group * (GROUP // 2) + tl.arange(0, GROUP // 2)[None, :]
        packed = tl.load(packed_ptr + pairs, mask=cols[:, None] < n, other=0)
        zeros = tl.load(zeros_ptr + cols * (k // GROUP) + group, mask=cols < n, other=0)
        scales = tl.load(scales_ptr + cols * (k // GROUP) + group, mask=cols < n, other=0)
        levels = tl.interleave(packed & 15, packed >> 4).to(tl.float32) - zeros.to(tl.float32)[:, None]
        total += tl.dot(x, tl.trans(levels.to(x.dtype)), input_precision="ieee") * scales[None, :]
    tl.store(out_ptr + rows * n + cols[None, :], total, mask=(rows < m) & (cols[None, :] < n))


class ModelNew(nn.Module):
    def forward(self, x, packed, zeros, scales):
        (m, k), (n, groups) = x.shape, scales.shape
        out = torch.empty(m, n, dtype=x.dtype, device=x.device)
        grid = (triton.cdiv(m, BLOCK_M), triton.cdiv(n, BLOCK_N))
        matmul_kernel[grid](
            x,
            packed,
            zeros,
            scales,
            out,
            m,
            k,
            n,
            k // groups,
            BLOCK_M,
            BLOCK_N,
            num_warps=WARPS,
            num_stages=STAGES,
        )
        return out
