"""One program for each sample, and three passes over it: the mean, the variance, the result."""

import torch
import triton
import triton.language as tl
from torch import nn

BLOCK = 8192  # tune: 4096, 8192, 16384
WARPS = 16  # tune: 8, 16, 32


@triton.jit
def layernorm_kernel(x_ptr, weight_ptr, bias_ptr, out_ptr, cols, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * cols
    out_ptr += row * cols
    lanes = tl.arange(0, BLOCK)

    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, cols, BLOCK):
        sums += tl.load(x_ptr + start + lanes, mask=start + lanes < cols, other=0).to(tl.float32)
    mean = tl.sum(sums, axis=0) / cols

    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, cols, BLOCK):
        inside = start + lanes < cols
        centred = tl.load(x_ptr + start + lanes, mask=inside, other=0).to(tl.float32) - mean
        squares += tl.where(inside, centred * centred, 0)
    scale = tl.rsqrt(tl.sum(squares, axis=0) / cols + 1e-5)

    for start in range(0, cols, BLOCK):
        inside = start + lanes < cols
        x = tl.load(x_ptr + start + lanes, mask=inside).to(tl.float32)
        weight = tl.load(weight_ptr + start + lanes, mask=inside)
        bias = tl.load(bias_ptr + start + lanes, mask=inside)
        tl.store(out_ptr + start + lanes, (x - mean) * scale * weight + bias, mask=inside)


class ModelNew(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.norm = nn.LayerNorm(shape)

    def forward(self, x):
        x, weight, bias = x.contiguous(), self.norm.weight, self.norm.bias
        out = torch.empty_like(x)
        layernorm_kernel[(len(x),)](x, weight, bias, out, weight.numel(), BLOCK=BLOCK, num_warps=WARPS)
        return out
