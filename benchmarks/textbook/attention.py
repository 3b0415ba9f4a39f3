"""Causal attention with an online softmax."""

import torch
import triton
import triton.language as tl
from torch import nn

DTYPE = torch.float16


class Model(nn.Module):
    def forward(self, q, k, v):
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


@triton.jit
def attention(q_ptr, k_ptr, v_ptr, out_ptr, length, scale, DIM: tl.constexpr, BLOCK: tl.constexpr):
    head = tl.program_id(1) * length * DIM + tl.arange(0, DIM)[None, :]
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    q = tl.load(q_ptr + head + rows[:, None] * DIM)
    peak = tl.full([BLOCK], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    mixed = tl.zeros([BLOCK, DIM], tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BLOCK, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        k = tl.load(k_ptr + head + cols[:, None] * DIM)
        v = tl.load(v_ptr + head + cols[:, None] * DIM)
        scores = tl.where(rows[:, None] >= cols[None, :], tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights = tl.exp(scores - new_peak[:, None])
        shrink = tl.exp(peak - new_peak)
        total = total * shrink + tl.sum(weights, axis=1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * shrink[:, None])
        peak = new_peak
    tl.store(out_ptr + head + rows[:, None] * DIM, mixed / total[:, None])


class ModelNew(nn.Module):
    def forward(self, q, k, v):
        batch, heads, length, dim = q.shape
        out = torch.empty_like(q)
        attention[(length // 64, batch * heads)](q, k, v, out, length, dim**-0.5, dim, 64)
        return out


def get_inputs():
    return [torch.randn(2, 32, 1024, 64) for _ in range(3)]


def get_init_inputs():
    return []


def get_shapes(device):
    return [{"dtype": DTYPE}]
