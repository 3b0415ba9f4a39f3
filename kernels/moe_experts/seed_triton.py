"""Sorts the routed pairs by expert. A program then takes one expert's rows, for one tile of columns."""

import torch
import triton
import triton.language as tl
from torch import nn

BLOCK_M = 32  # tune: 16, 32, 64, 128
BLOCK_N = 64  # tune: 32, 64, 128
BLOCK_K = 64  # tune: 32, 64, 128
WARPS = 4  # tune: 4, 8
STAGES = 3  # tune: 2, 3, 4


@triton.jit
def experts_kernel(
    x_ptr,
    weight_ptr,
    out_ptr,
    order_ptr,
    starts_ptr,
    k,
    n,
    pairs_per_row,
    IS_GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    expert = tl.program_id(0)
    cols = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    weight_ptr += (expert * (2 if IS_GATED else 1) * n + cols) * k
    end = tl.load(starts_ptr + expert + 1)
    for first in range(tl.load(starts_ptr + expert), end, BLOCK_M):
        places = (first + tl.arange(0, BLOCK_M))[:, None]
        pairs = tl.load(order_ptr + places, mask=places < end, other=0)
        total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        up = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for start in range(0, k, BLOCK_K):
            inner = start + tl.arange(0, BLOCK_K)
            x = tl.load(x_ptr + pairs // pairs_per_row * k + inner[None, :], mask=inner[None, :] < k, other=0)
            inside = (inner[:, None] < k) & (cols < n)
            weight = tl.load(weight_ptr + inner[:, None], mask=inside, other=0)
            total = tl.dot(x, weight, total, input_precision="ieee")
            if IS_GATED:
                weight = tl.load(weight_ptr + n * k + inner[:, None], mask=inside, other=0)
                up = tl.dot(x, weight, up, input_precision="ieee")
        if IS_GATED:
            total = total * tl.sigmoid(total) * up
        tl.store(out_ptr + pairs * n + cols, total, mask=(places < end) & (cols < n))


def by_expert(x, weight, n, order, starts, is_gated):
    out = x.new_empty(len(order), n)
    grid, sizes = (len(weight), triton.cdiv(n, BLOCK_N)), (x.shape[1], n, len(order) // len(x))
    experts_kernel[grid](
        x,
        weight,
        out,
        order,
        starts,
        *sizes,
        is_gated,
        BLOCK_M,
        BLOCK_N,
        BLOCK_K,
        num_warps=WARPS,
        num_stages=STAGES,
    )
    return out


class ModelNew(nn.Module):
    def __init__(self, experts, width, hidden):
        super().__init__()
        self.gate_up = nn.Parameter(torch.empty(experts, 2 * hidden, width))
        self.down = nn.Parameter(torch.empty(experts, width, hidden))

    def forward(self, x, chosen, shares):
        experts, width, hidden = self.down.shape
        in_order, order = chosen.flatten().sort()
        every = torch.arange(experts + 1, dtype=chosen.dtype, device=x.device)
        starts = torch.searchsorted(in_order, every, out_int32=True)
        activations = by_expert(x, self.gate_up, hidden, order, starts, is_gated=True)
        out = by_expert(activations, self.down, width, order, starts, is_gated=False)
        return (out.view(*chosen.shape, width) * shares[..., None]).sum(dim=1)
