"""Causal fp16 attention over 64 heads of 2048 × 64, with an online softmax."""

import torch
import triton
import triton.language as tl

QUERIES = 32  # tune: 16, 32, 64, 128
KEYS = 32  # tune: 16, 32, 64, 128
LONGEST_FIRST = False  # tune: False, True
HEADS_FIRST = False  # tune: False, True
WARPS = 4  # tune: 2, 4, 8
STAGES = 1  # tune: 1, 2, 3, 4


@triton.jit
def attention(
    q_ptr,
    k_ptr,
    v_ptr,
    out_ptr,
    length,
    Q: tl.constexpr,
    K: tl.constexpr,
    LONGEST_FIRST: tl.constexpr,
    HEAD_AXIS: tl.constexpr,
):
    block = tl.program_id(1 - HEAD_AXIS)
    if LONGEST_FIRST:
        block = length // Q - 1 - block
    head = tl.program_id(HEAD_AXIS) * length * 64 + tl.arange(0, 64)[None, :]
    rows = block * Q + tl.arange(0, Q)
    q = tl.load(q_ptr + head + rows[:, None] * 64)
    peak = tl.full([Q], float("-inf"), tl.float32)
    total = tl.zeros([Q], tl.float32)
    out = tl.zeros([Q, 64], tl.float32)
    for start in range(0, (block + 1) * Q, K):
        cols = start + tl.arange(0, K)
        scores = tl.dot(q, tl.trans(tl.load(k_ptr + head + cols[:, None] * 64))) * (1.442695 / 8)
        scores = tl.where(cols[None, :] <= rows[:, None], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, axis=1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        values = tl.load(v_ptr + head + cols[:, None] * 64)
        out = tl.dot(weights.to(tl.float16), values, out * fade[:, None])
        total, peak = total * fade + tl.sum(weights, axis=1), higher
    tl.store(out_ptr + head + rows[:, None] * 64, out / total[:, None])


def inputs():
    return [torch.randn(1, 64, 2048, 64, dtype=torch.float16, device="cuda") for _ in range(3)]


def reference(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def run(q, k, v):
    out, (_, heads, length, _) = torch.empty_like(q), q.shape
    grid, axis = ((heads, length // QUERIES), 0) if HEADS_FIRST else ((length // QUERIES, heads), 1)
    attention[grid](
        q, k, v, out, length, QUERIES, KEYS, LONGEST_FIRST, axis, num_warps=WARPS, num_stages=STAGES
    )
    return out
