"""One program for each row, and two passes over it: the mean square, the result."""

import torch
import triton
import triton.language as tl
from torch import nn

BLOCK = 256  # tune: 128, 256, 512, 1024, 2048, 4096
WARPS = 4  # tune: 1, 2, 4, 8, 16


@triton.jit
def rmsnorm_kernel(x_ptr, weight_ptr, out_ptr, cols, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * cols
    out_ptr += row * cols
    lanes = tl.arange(0, BLOCK)

    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, cols, BLOCK):
        x = tl.load(x_ptr + start + lanes, mask=start + lanes < cols, other=0).to(tl.float32)
        squares += x * x
    scale = tl.rsqrt(tl.sum(squares, axis=0) / cols + 1e-6)

    for start in range(0, cols, BLOCK):
        inside = start + lanes < cols
        x = tl.load(x_ptr + start + lanes, mask=inside).to(tl.float32)
        weight = tl.load(weight_ptr + start + lanes, mask=inside)
        tl.store(out_ptr + start + lanes, x * scale * weight, mask=inside)


class ModelNew(nn.Module):
    def __init__(self, cols):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(cols))

    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        rows, cols = x.shape
        rmsnorm_kernel[(rows,)](x, self.weight, out, cols, BLOCK=BLOCK, num_warps=WARPS)
        return out
