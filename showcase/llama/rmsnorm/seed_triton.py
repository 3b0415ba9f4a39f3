# optional seed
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
    scale = tl.rsqrt(tl.sum(squares, axis=0) / cols + 1e-05)

    for start in range(0, cols, BLOCK):
        inside = start + lanes < cols
        x = tl.load(x_ptr + start + lanes, mask=inside).to(tl.float32)
        weight = tl.load(weight_ptr + start + lanes, mask=inside)
        tl.store(out_ptr + start + lanes, x * scale * weight, mask=inside)


class Kernel(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, x, weight):
        x = x.contiguous()
        out = torch.empty_like(x)
        rows, cols = x.shape
        rmsnorm_kernel[(rows,)](x, weight, out, cols, BLOCK=BLOCK, num_warps=WARPS)
        return out


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = Kernel()

    def forward(self, x, weight):
        return self.kernel.forward(x.reshape(-1, x.shape[-1]), weight.to(x.dtype).contiguous().view(-1)).view(x.shape)
