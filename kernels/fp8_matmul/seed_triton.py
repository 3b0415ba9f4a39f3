"""One program for each tile of the result. It scales the product of each block, and sums those in float32."""

import torch
import triton
import triton.language as tl
from torch import nn

BLOCK_M = 64  # tune: 16, 32, 64, 128
BLOCK_N = 64  # tune: 32, 64, 128
WARPS = 4  # tune: 4, 8
STAGES = 3  # tune: 2, 3, 4, 5


@triton.jit
def matmul_kernel(
    x_ptr,
    x_scales_ptr,
    weight_ptr,
    weight_scales_ptr,
    out_ptr,
    m,
    k,
    n,
    BLOCK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    rows = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    cols = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    blocks = k // BLOCK
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for block in range(blocks):
        inner = block * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(
            x_ptr + rows % m * k + inner[None, :]
        )  # rows past the end wrap around, and are not stored
        weight = tl.load(weight_ptr + cols * k + inner[:, None])
        x_scales = tl.load(x_scales_ptr + rows % m * blocks + block)
        weight_scales = tl.load(weight_scales_ptr + cols // BLOCK * blocks + block)
        total += tl.dot(x, weight) * x_scales * weight_scales
    tl.store(out_ptr + rows * n + cols, total, mask=rows < m)


class ModelNew(nn.Module):
    def forward(self, x, x_scales, weight, weight_scales):
        (m, k), n = x.shape, len(weight)
        out = torch.empty(m, n, dtype=torch.bfloat16, device=x.device)
        tensors, block = (x, x_scales, weight, weight_scales, out), k // x_scales.shape[1]
        grid = (triton.cdiv(m, BLOCK_M), n // BLOCK_N)
        matmul_kernel[grid](*tensors, m, k, n, block, BLOCK_M, BLOCK_N, num_warps=WARPS, num_stages=STAGES)
        return out
