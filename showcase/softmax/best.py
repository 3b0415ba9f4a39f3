"""One read of each row: a softmax within each warp, then one merge across warps."""

import torch
import triton
import triton.language as tl
from torch import nn

WARPS = 4  # tune: 1, 2, 4, 8, 16
EVICT = 1  # tune: 0, 1
STREAM = 0  # tune: 0, 1


@triton.jit
def merge(peak_a, total_a, peak_b, total_b):
    peak = tl.maximum(peak_a, peak_b)
    return peak, total_a * tl.exp(peak_a - peak) + total_b * tl.exp(peak_b - peak)


@triton.jit
def segment_kernel(
    x_ptr, out_ptr, COLS: tl.constexpr, SEGMENTS: tl.constexpr, EVICT: tl.constexpr, STREAM: tl.constexpr
):
    CHUNKS: tl.constexpr = COLS // (SEGMENTS * 256)
    base = tl.program_id(0).to(tl.int64) * COLS
    lanes = tl.arange(0, COLS)
    if EVICT:
        flat = tl.load(x_ptr + base + lanes, eviction_policy="evict_first")
    else:
        flat = tl.load(x_ptr + base + lanes)
    x = tl.reshape(flat.to(tl.float32), (CHUNKS, SEGMENTS, 256))

    # A finite floor makes a segment of -inf contribute exactly zero.
    peaks = tl.maximum(tl.max(tl.max(x, axis=0), axis=1), -3.4e38)
    e = tl.exp(x - peaks[None, :, None])
    totals = tl.sum(tl.sum(e, axis=0), axis=1)

    peak, total = tl.reduce((peaks, totals), 0, merge)
    scales = tl.exp(peaks - peak) / total
    y = tl.reshape(e * scales[None, :, None], (COLS,)).to(out_ptr.dtype.element_ty)
    if STREAM:
        tl.store(out_ptr + base + lanes, y, cache_modifier=".cs")
    else:
        tl.store(out_ptr + base + lanes, y)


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
        if cols == 4096 and x.element_size() == 2:
            segment_kernel[(rows,)](x, out, COLS=cols, SEGMENTS=WARPS, EVICT=EVICT, STREAM=STREAM, num_warps=WARPS)
        else:
            softmax_kernel[(rows,)](x, out, cols, BLOCK=1024, num_warps=4)
        return out
