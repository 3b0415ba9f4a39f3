"""One program for each row."""

import torch
import triton
import triton.language as tl
from torch import nn

BLOCK = 256  # tune: 128, 256, 512, 1024, 2048, 4096
WARPS = 4  # tune: 1, 2, 4, 8, 16


@triton.jit
def reduce_kernel(x_ptr, out_ptr, cols, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, cols, BLOCK):
        sums += tl.load(x_ptr + row * cols + start + lanes, mask=start + lanes < cols, other=0).to(tl.float32)
    tl.store(out_ptr + row, tl.sum(sums, axis=0))


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        rows, cols = x.shape
        out = torch.empty(rows, dtype=x.dtype, device=x.device)
        reduce_kernel[(rows,)](x, out, cols, BLOCK=BLOCK, num_warps=WARPS)
        return out
