"""Rotary embedding in one launch: the angles stay in registers for several heads."""

import torch
import triton
import triton.language as tl
from torch import nn

POSITIONS = 16  # tune: 4, 8, 16, 32, 64
HEADS = 3  # tune: 1, 2, 3, 4
WARPS = 4  # tune: 1, 2, 4, 8
POLICY = 1  # tune: 0, 1, 2, 3, 4, 5

CHUNKS = POSITIONS * 8
GRID = (12 // HEADS, 512 // POSITIONS, 8)


@triton.jit
def _read(ptr, POLICY: tl.constexpr):
    if POLICY % 3 == 0:
        value = tl.load(ptr)
    elif POLICY % 3 == 1:
        value = tl.load(ptr, eviction_policy="evict_first")
    else:
        value = tl.load(ptr, cache_modifier=".cg")
    return value


@triton.jit
def _turn(dst, x, c, s, CHUNKS: tl.constexpr, POLICY: tl.constexpr):
    even, odd = tl.split(tl.reshape(x.to(tl.float32), (CHUNKS, 4, 2)))
    y = tl.reshape(tl.join(even * c - odd * s, even * s + odd * c), (CHUNKS, 8)).to(x.dtype)
    if POLICY >= 3:
        tl.store(dst, y, cache_modifier=".cs")
    else:
        tl.store(dst, y)


@triton.jit
def rotary_kernel(x_ptr, cos_ptr, sin_ptr, out_ptr, CHUNKS: tl.constexpr, HEADS: tl.constexpr, POLICY: tl.constexpr):
    head = tl.program_id(0) * HEADS
    batch = tl.program_id(2)
    # A chunk is 8 values, or 4 pairs; a head has 8 chunks at each position.
    chunk = tl.program_id(1) * CHUNKS + tl.arange(0, CHUNKS)
    lanes = tl.arange(0, 8)[None, :]

    source = (chunk >> 3) * 96 + (chunk & 7)
    src = x_ptr + (batch * 393216 + head * 64) + (source[:, None] * 8 + lanes)
    x0 = _read(src, POLICY)
    if HEADS > 1:
        x1 = _read(src + 64, POLICY)
    if HEADS > 2:
        x2 = _read(src + 128, POLICY)
    if HEADS > 3:
        x3 = _read(src + 192, POLICY)

    angle = chunk[:, None] * 4 + tl.arange(0, 4)[None, :]
    c = tl.load(cos_ptr + angle).to(tl.float32)
    s = tl.load(sin_ptr + angle).to(tl.float32)

    dst = out_ptr + (batch * 393216 + head * 32768) + (chunk[:, None] * 8 + lanes)
    _turn(dst, x0, c, s, CHUNKS, POLICY)
    if HEADS > 1:
        _turn(dst + 32768, x1, c, s, CHUNKS, POLICY)
    if HEADS > 2:
        _turn(dst + 65536, x2, c, s, CHUNKS, POLICY)
    if HEADS > 3:
        _turn(dst + 98304, x3, c, s, CHUNKS, POLICY)


class ModelNew(nn.Module):
    def forward(self, x, cos, sin):
        if x.stride() != (393216, 64, 768, 1):
            x = x.transpose(1, 2).contiguous()
        out = x.new_empty((8, 12, 512, 64))
        rotary_kernel[GRID](x, cos.contiguous(), sin.contiguous(), out, CHUNKS, HEADS, POLICY, num_warps=WARPS)
        return out
