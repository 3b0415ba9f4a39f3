# optional seed
"""Three tiled matrix products, and one more kernel for the gating."""

import torch
import triton
import triton.language as tl
from torch import nn

BLOCK_M = 64  # tune: 64, 128, 256
BLOCK_N = 64  # tune: 64, 128, 256
BLOCK_K = 32  # tune: 32, 64, 128
WARPS = 4  # tune: 4, 8
STAGES = 2  # tune: 2, 3, 4


@triton.jit
def linear_kernel(
    x_ptr, weight_ptr, out_ptr, m, k, n, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
):
    rows = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    cols = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, k, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + rows * k + inner[None, :], mask=(rows < m) & (inner[None, :] < k), other=0)
        w = tl.load(weight_ptr + cols * k + inner[:, None], mask=(inner[:, None] < k) & (cols < n), other=0)
        total = tl.dot(x, w, total, input_precision="ieee")
    tl.store(out_ptr + rows * n + cols, total, mask=(rows < m) & (cols < n))


@triton.jit
def gating_kernel(gate_ptr, up_ptr, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_ptr + index, mask=index < count).to(tl.float32)
    up = tl.load(up_ptr + index, mask=index < count).to(tl.float32)
    tl.store(gate_ptr + index, gate * tl.sigmoid(gate) * up, mask=index < count)


def linear(x, weight):
    (m, k), n = x.shape, len(weight)
    out = torch.empty(m, n, dtype=x.dtype, device=x.device)
    grid = (triton.cdiv(m, BLOCK_M), triton.cdiv(n, BLOCK_N))
    linear_kernel[grid](
        x, weight, out, m, k, n, BLOCK_M, BLOCK_N, BLOCK_K, num_warps=WARPS, num_stages=STAGES
    )
    return out


class Kernel(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, x, gate_weight, up_weight, down_weight):
        x = x.contiguous()
        gate, up = linear(x, gate_weight), linear(x, up_weight)
        gating_kernel[(triton.cdiv(gate.numel(), 1024),)](gate, up, gate.numel(), 1024)
        return linear(gate, down_weight)


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = Kernel()

    def forward(self, x, gate_weight, up_weight, down_weight):
        return self.kernel.forward(x.reshape(-1, x.shape[-1]), gate_weight.contiguous(), up_weight.contiguous(), down_weight.contiguous()).view(*x.shape[:-1], -1)
