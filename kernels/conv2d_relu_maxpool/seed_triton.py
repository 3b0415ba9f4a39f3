"""A matrix product of pixels by filters that gathers each pixel's patch, then a kernel for the rest."""

import torch
import triton
import triton.language as tl
from torch import nn

BLOCK_M = 64  # tune: 32, 64, 128
BLOCK_N = 32  # tune: 32, 64, 128
BLOCK_K = 32  # tune: 16, 32
WARPS = 4  # tune: 4, 8

CHANNELS, FILTERS, SIDE, OUT_SIDE = map(tl.constexpr, (3, 96, 224, 55))
SIZE, STRIDE, PADDING = map(tl.constexpr, (11, 4, 2))


@triton.jit
def conv_kernel(
    x_ptr, weight_ptr, bias_ptr, out_ptr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
):
    TAPS: tl.constexpr = CHANNELS * SIZE * SIZE
    image = tl.program_id(2)
    pixels = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    filters = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, TAPS, BLOCK_K):
        taps = start + tl.arange(0, BLOCK_K)
        plane = image * CHANNELS + taps[None, :] // (SIZE * SIZE)
        row = pixels // OUT_SIDE * STRIDE - PADDING + taps[None, :] // SIZE % SIZE
        col = pixels % OUT_SIDE * STRIDE - PADDING + taps[None, :] % SIZE
        inside = (taps[None, :] < TAPS) & (row >= 0) & (row < SIDE) & (col >= 0) & (col < SIDE)
        x = tl.load(x_ptr + (plane * SIDE + row) * SIDE + col, mask=inside, other=0)
        wanted = (taps[:, None] < TAPS) & (filters < FILTERS)
        weight = tl.load(weight_ptr + filters * TAPS + taps[:, None], mask=wanted, other=0)
        total = tl.dot(x, weight, total, input_precision="ieee")
    total += tl.load(bias_ptr + filters, mask=filters < FILTERS)
    out_ptr += (image * FILTERS + filters) * OUT_SIDE * OUT_SIDE + pixels
    tl.store(out_ptr, total, mask=(pixels < OUT_SIDE * OUT_SIDE) & (filters < FILTERS))


@triton.jit
def relu_pool_kernel(x_ptr, out_ptr, count, BLOCK: tl.constexpr):
    POOLED: tl.constexpr = (OUT_SIDE - 1) // 2
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    plane, row, col = index // (POOLED * POOLED), index // POOLED % POOLED, index % POOLED
    x_ptr += (plane * OUT_SIDE + 2 * row) * OUT_SIDE + 2 * col
    peak = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(9):
        x = tl.load(x_ptr + tap // 3 * OUT_SIDE + tap % 3, mask=index < count)
        peak = tl.maximum(peak, x, propagate_nan=tl.PropagateNan.ALL)
    tl.store(out_ptr + index, peak, mask=index < count)


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 96, kernel_size=11, stride=4, padding=2)

    def forward(self, x):
        x, weight, bias = x.contiguous(), self.conv.weight, self.conv.bias
        out = torch.empty(len(x), 96, 55, 55, dtype=x.dtype, device=x.device)
        grid = (triton.cdiv(55 * 55, BLOCK_M), triton.cdiv(96, BLOCK_N), len(x))
        conv_kernel[grid](x, weight, bias, out, BLOCK_M, BLOCK_N, BLOCK_K, num_warps=WARPS)
        pooled = torch.empty(len(x), 96, 27, 27, dtype=x.dtype, device=x.device)
        relu_pool_kernel[(triton.cdiv(pooled.numel(), 512),)](out, pooled, pooled.numel(), 512)
        return pooled
