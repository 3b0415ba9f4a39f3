"""One program per row: the head of the row waits in L2 and its tail in registers."""

import torch
import triton
import triton.language as tl
from torch import nn

CHUNK = 8192  # tune: 4096, 8192, 16384
TAIL = 32768  # tune: 16384, 32768
WARPS = 32  # tune: 16, 32


@triton.jit
def load_tail(x_ptr, START: tl.constexpr, TAIL: tl.constexpr, COLS: tl.constexpr):
    offs = START + tl.arange(0, TAIL)
    if START + TAIL == COLS:
        t = tl.load(x_ptr + offs, eviction_policy="evict_first")
    else:
        t = tl.load(x_ptr + offs, mask=offs < COLS, other=float("-inf"), eviction_policy="evict_first")
    return t


@triton.jit
def softmax_kernel(
    x_ptr, out_ptr,
    COLS: tl.constexpr, CHUNK: tl.constexpr, N: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr,
):
    base = tl.program_id(0).to(tl.int64) * COLS
    x_ptr += base
    out_ptr += base
    lanes = tl.arange(0, CHUNK)

    # A finite start keeps a chunk made only of -inf from giving NaN.
    peak = tl.full([], -3.4028234e38, tl.float32)
    total = tl.full([], 0.0, tl.float32)

    # Stream the head, with the next load always in flight.
    if N > 0:
        ahead = tl.load(x_ptr + lanes, eviction_policy="evict_last")
    else:
        tail = load_tail(x_ptr, HEAD, TAIL, COLS)
    for i in tl.static_range(N):
        x = ahead
        if i + 1 < N:
            ahead = tl.load(x_ptr + lanes + (i + 1) * CHUNK, eviction_policy="evict_last")
        else:
            tail = load_tail(x_ptr, HEAD, TAIL, COLS)
        higher = tl.maximum(peak, tl.max(x, axis=0))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(x - higher), axis=0)
        peak = higher

    # The tail's exponentials are taken against the maximum of the whole row.
    top = tl.maximum(peak, tl.max(tail, axis=0))
    if N > 0:
        ahead = tl.load(x_ptr + lanes + (N - 1) * CHUNK, eviction_policy="evict_first")
    e = tl.exp(tail - top)
    total = total * tl.exp(peak - top) + tl.sum(e, axis=0)
    scale = 1.0 / total

    offs = HEAD + tl.arange(0, TAIL)
    if HEAD + TAIL == COLS:
        tl.store(out_ptr + offs, e * scale, cache_modifier=".cs")
    else:
        tl.store(out_ptr + offs, e * scale, mask=offs < COLS, cache_modifier=".cs")

    # Re-read the head from L2, newest chunk first.
    for j in tl.static_range(N):
        x = ahead
        if j + 1 < N:
            ahead = tl.load(x_ptr + lanes + (N - 2 - j) * CHUNK, eviction_policy="evict_first")
        tl.store(out_ptr + lanes + (N - 1 - j) * CHUNK, tl.exp(x - top) * scale, cache_modifier=".cs")


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        rows, cols = x.shape
        tail = min(TAIL, triton.next_power_of_2(cols))
        n = triton.cdiv(max(cols - tail, 0), CHUNK)
        softmax_kernel[(rows,)](
            x, out, COLS=cols, CHUNK=CHUNK, N=n, HEAD=n * CHUNK, TAIL=tail, num_warps=WARPS
        )
        return out
