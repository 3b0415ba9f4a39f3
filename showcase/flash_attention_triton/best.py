"""Mirrored query blocks with a fixed softmax reference, and an online softmax where that overflows."""

import math

import torch
import triton
import triton.language as tl
from torch import nn

BLOCK_M = 64  # tune: 64, 128
BLOCK_N = 64  # tune: 32, 64, 128
STAGES = 3  # tune: 2, 3, 4
MAX_REGS = 128  # tune: 128, 168, 255
LONG_FIRST = 0  # tune: 0, 1


@triton.jit
def online_block(
    q_ptr, k_ptr, v_ptr, out_ptr, first, scale, coarse,
    LENGTH: tl.constexpr, DIM: tl.constexpr, BLOCK_M: tl.constexpr,
):
    """The general path: any length and any range of scores."""
    dims = tl.arange(0, DIM)[None, :]
    keys = tl.arange(0, 32)
    tile = keys[:, None] * DIM + dims
    rows = (first + tl.arange(0, BLOCK_M))[:, None]
    q = tl.load(q_ptr + rows * DIM + dims, mask=rows < LENGTH, other=0.0)
    peak = tl.full([BLOCK_M], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    mixed = tl.zeros([BLOCK_M, DIM], tl.float32)
    for start in tl.range(0, first + BLOCK_M, 32, num_stages=1):
        inside = (start + keys)[:, None] < LENGTH
        k = tl.load(k_ptr + start * DIM + tile, mask=inside, other=0.0)
        v = tl.load(v_ptr + start * DIM + tile, mask=inside, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        scores = tl.where(rows - start >= keys[None, :], scores, float("-inf"))
        top = tl.max(scores, axis=1)
        # Past 2**28 the softmax is a hard max; a power of two makes the FMA cancel exactly.
        slope = tl.where(tl.abs(top) > 268435456.0, coarse, scale)
        new_peak = tl.maximum(peak, top * slope)
        weights = tl.exp2(scores * slope[:, None] - new_peak[:, None])
        shrink = tl.exp2(peak - new_peak)
        total = total * shrink + tl.sum(weights, axis=1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * shrink[:, None], input_precision="ieee")
        peak = new_peak
    out = (mixed * (1.0 / total)[:, None]).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + rows * DIM + dims, out, mask=rows < LENGTH)


@triton.jit
def fixed_block(
    q_ptr, k_ptr, v_ptr, out_ptr, first, scale,
    DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):
    """Returns 1 for each row whose weights may have left the range of float16."""
    dims = tl.arange(0, DIM)[None, :]
    local = tl.arange(0, BLOCK_M)[:, None]
    keys = tl.arange(0, BLOCK_N)
    own = local * DIM + dims
    tile = keys[:, None] * DIM + dims
    q = tl.load(q_ptr + first * DIM + own, eviction_policy="evict_first")
    peak = tl.zeros([BLOCK_M], tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    mixed = tl.zeros([BLOCK_M, DIM], tl.float32)
    for start in range(0, first + BLOCK_M, BLOCK_N):
        k = tl.load(k_ptr + start * DIM + tile)
        v = tl.load(v_ptr + start * DIM + tile)
        scores = tl.dot(q, tl.trans(k))
        if start + BLOCK_N > first:
            # Bits 1 and 2 of a column come from the lane; the others are known at compile time.
            reach = local - (keys & 6)[None, :] + (first - start)
            scores = tl.where(reach >= (keys & (BLOCK_N - 7))[None, :], scores, float("-inf"))
        if start == 0:
            peak = tl.max(scores, axis=1) * scale
        weights = tl.exp2(scores * scale - peak[:, None])
        mixed = tl.dot(weights.to(tl.float16), v, mixed)
        total += tl.sum(weights, axis=1)
    out = (mixed * (1.0 / total)[:, None]).to(tl.float16)
    tl.store(out_ptr + first * DIM + own, out)
    # The sum bounds every weight, and a NaN fails both comparisons.
    safe = (total > 0.5) & (total < 60000.0)
    return 1 - safe.to(tl.int32)


@triton.jit
def attention_kernel(
    q_ptr,
    k_ptr,
    v_ptr,
    out_ptr,
    scale,
    coarse,
    LENGTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    FAST: tl.constexpr,
    LONG_FIRST: tl.constexpr,
):
    pair = tl.program_id(0)
    if LONG_FIRST == 1:
        pair = BLOCKS - 1 - pair
    mirror = BLOCKS - 1 - pair
    head = tl.program_id(1).to(tl.int64) * (LENGTH * DIM)
    q_ptr += head
    k_ptr += head
    v_ptr += head
    out_ptr += head
    count = 1 + (pair != mirror).to(tl.int32)
    if FAST:
        unsafe = tl.zeros([BLOCK_M], tl.int32)
        for half in range(0, count):
            first = (pair + half * (mirror - pair)) * BLOCK_M
            unsafe = unsafe | fixed_block(q_ptr, k_ptr, v_ptr, out_ptr, first, scale, DIM, BLOCK_M, BLOCK_N)
        count = count * tl.max(unsafe, axis=0)
        tl.debug_barrier()
    for again in range(0, count):
        row = (pair + again * (mirror - pair)) * BLOCK_M
        online_block(q_ptr, k_ptr, v_ptr, out_ptr, row, scale, coarse, LENGTH, DIM, BLOCK_M)


class ModelNew(nn.Module):
    def forward(self, q, k, v):
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        batch, heads, length, dim = q.shape
        out = torch.empty_like(q)
        fast = q.dtype == torch.float16 and dim == 64 and length % BLOCK_M == 0 and length % BLOCK_N == 0
        if fast:
            block_m, block_n, stages = BLOCK_M, BLOCK_N, STAGES
            regs = MAX_REGS if block_n <= 64 else 255
        else:
            block_m, block_n, stages, regs = 64, 64, 2, 255
        scale = dim**-0.5 * math.log2(math.e)
        coarse = 2.0 ** math.ceil(math.log2(scale))
        blocks = triton.cdiv(length, block_m)
        attention_kernel[((blocks + 1) // 2, batch * heads)](
            q, k, v, out, scale, coarse, length, blocks, dim, block_m, block_n, fast, LONG_FIRST,
            num_warps=block_m // 16, num_stages=stages, maxnreg=regs,
        )
        return out
