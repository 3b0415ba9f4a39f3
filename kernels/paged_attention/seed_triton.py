"""One program for each KV head of each sequence, with an online softmax over blocks of its tokens."""

import torch
import triton
import triton.language as tl
from torch import nn

BLOCK = 64  # tune: 32, 64, 128
WARPS = 4  # tune: 2, 4, 8
STAGES = 2  # tune: 1, 2, 3


@triton.jit
def decode_kernel(
    q_ptr,
    k_ptr,
    v_ptr,
    table_ptr,
    lengths_ptr,
    out_ptr,
    table,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    sequence, kv_head = tl.program_id(0), tl.program_id(1)
    length = tl.load(lengths_ptr + sequence)
    heads, dims = tl.arange(0, 16)[:, None], tl.arange(0, DIM)[None, :]  # tl.dot needs 16 rows
    at = ((sequence * KV_HEADS + kv_head) * GROUP + heads) * DIM + dims
    q = tl.load(q_ptr + at, mask=heads < GROUP, other=0)
    peak = tl.full([16], float("-inf"), tl.float32)
    total = tl.zeros([16], tl.float32)
    mixed = tl.zeros([16, DIM], tl.float32)
    for start in range(0, length, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        inside = tokens < length
        pages = tl.load(table_ptr + sequence * table + tokens // PAGE, mask=inside, other=0).to(tl.int64)
        rows = (((pages * PAGE + tokens % PAGE) * KV_HEADS + kv_head) * DIM)[:, None]
        k = tl.load(k_ptr + rows + dims, mask=inside[:, None], other=0)
        v = tl.load(v_ptr + rows + dims, mask=inside[:, None], other=0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(inside[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        base = tl.where(new_peak == float("-inf"), 0, new_peak)
        weights = tl.exp(scores - base[:, None])
        shrink = tl.exp(peak - base)
        total = total * shrink + tl.sum(weights, axis=1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * shrink[:, None], input_precision="ieee")
        peak = new_peak
    tl.store(out_ptr + at, mixed / tl.where(total == 0, 1, total)[:, None], mask=heads < GROUP)


class ModelNew(nn.Module):
    def forward(self, q, k_cache, v_cache, block_table, lengths):
        (batch, heads, dim), (_, page, kv_heads, _) = q.shape, k_cache.shape
        out = torch.empty_like(q)
        tensors = (q, k_cache, v_cache, block_table, lengths, out)
        sizes = (block_table.shape[1], dim**-0.5, kv_heads, heads // kv_heads, dim, page)
        decode_kernel[batch, kv_heads](*tensors, *sizes, BLOCK, num_warps=WARPS, num_stages=STAGES)
        return out
