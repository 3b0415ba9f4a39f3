"""One program for each row, and three passes over it: the maximum, the sum, the result."""

import torch
import triton
import triton.language as tl
from torch import nn

BLOCK = 2048  # tune: 1024, 2048, 4096, 8192, 16384
WARPS = 8  # tune: 4, 8, 16, 32


@triton.jit
def softmax_kernel(x_ptr, out_ptr, cols, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * cols
    out_ptr += row * cols
    lanes = tl.arange(0, BLOCK)

    peaks = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, cols, BLOCK):
        x = tl.load(x_ptr + start + lanes, mask=start + lanes < cols, other=float("-inf"))
        peaks = tl.maximum(peaks, x.to(tl.float32))
    peak = tl.max(peaks, axis=0)

    totals = tl.zeros([BLOCK], tl.float32)
    for start in range(0, cols, BLOCK):
        x = tl.load(x_ptr + start + lanes, mask=start + lanes < cols, other=float("-inf"))
        totals += tl.exp(x.to(tl.float32) - peak)
    total = tl.sum(totals, axis=0)

    for start in range(0, cols, BLOCK):
        x = tl.load(x_ptr + start + lanes, mask=start + lanes < cols, other=float("-inf"))
        tl.store(out_ptr + start + lanes, tl.exp(x.to(tl.float32) - peak) / total, mask=start + lanes < cols)


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        rows, cols = x.shape
        softmax_kernel[(rows,)](x, out, cols, BLOCK=BLOCK, num_warps=WARPS)
        return out
