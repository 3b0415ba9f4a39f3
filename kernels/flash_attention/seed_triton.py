"""One program for each block of queries, with an online softmax over the blocks of keys."""

import torch
import triton
import triton.language as tl
from torch import nn

BLOCK_M = 64  # tune: 32, 64, 128
BLOCK_N = 32  # tune: 32, 64, 128
WARPS = 4  # tune: 4, 8
STAGES = 1  # tune: 1, 2, 3


@triton.jit
def attention_kernel(
    q_ptr,
    k_ptr,
    v_ptr,
    out_ptr,
    length,
    scale,
    DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    head = tl.program_id(1) * length * DIM + tl.arange(0, DIM)[None, :]
    rows = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    q = tl.load(q_ptr + head + rows * DIM, mask=rows < length, other=0)
    peak = tl.full([BLOCK_M], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    mixed = tl.zeros([BLOCK_M, DIM], tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BLOCK_M, BLOCK_N):
        cols = start + tl.arange(0, BLOCK_N)
        k = tl.load(k_ptr + head + cols[:, None] * DIM, mask=cols[:, None] < length, other=0)
        v = tl.load(v_ptr + head + cols[:, None] * DIM, mask=cols[:, None] < length, other=0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(rows >= cols[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights = tl.exp(scores - new_peak[:, None])
        shrink = tl.exp(peak - new_peak)
        total = total * shrink + tl.sum(weights, axis=1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * shrink[:, None], input_precision="ieee")
        peak = new_peak
    tl.store(out_ptr + head + rows * DIM, mixed / total[:, None], mask=rows < length)


class ModelNew(nn.Module):
    def forward(self, q, k, v):
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        batch, heads, length, dim = q.shape
        out = torch.empty_like(q)
        grid = (triton.cdiv(length, BLOCK_M), batch * heads)
        attention_kernel[grid](
            q, k, v, out, length, dim**-0.5, dim, BLOCK_M, BLOCK_N, num_warps=WARPS, num_stages=STAGES
        )
        return out
