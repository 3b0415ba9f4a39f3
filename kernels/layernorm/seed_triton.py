"""One program for each row, and three passes over it: the mean, the variance, the result."""

import torch
import triton
import triton.language as tl
from torch import nn

BLOCK = 256  # tune: 128, 256, 512, 1024, 2048
WARPS = 4  # tune: 1, 2, 4, 8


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
    def __init__(self, cols):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(cols))
        self.bias = nn.Parameter(torch.zeros(cols))

    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        rows, cols = x.shape
        layernorm_kernel[(rows,)](x, self.weight, self.bias, out, cols, BLOCK=BLOCK, num_warps=WARPS)
        return out
