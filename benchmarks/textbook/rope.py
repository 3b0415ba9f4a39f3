"""Rotary position embedding, over interleaved pairs."""

import torch
import triton
import triton.language as tl
from torch import nn

DTYPE = torch.float16


class Model(nn.Module):
    def forward(self, x, cos, sin):
        even, odd = x[..., ::2], x[..., 1::2]
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2)


@triton.jit
def rope(x_ptr, cos_ptr, sin_ptr, out_ptr, length, PAIRS: tl.constexpr):
    row = tl.program_id(0)
    position = row % length
    pairs = tl.arange(0, PAIRS)
    cos = tl.load(cos_ptr + position * PAIRS + pairs).to(tl.float32)
    sin = tl.load(sin_ptr + position * PAIRS + pairs).to(tl.float32)
    at = 2 * (row * PAIRS + pairs)
    even, odd = tl.load(x_ptr + at).to(tl.float32), tl.load(x_ptr + at + 1).to(tl.float32)
    tl.store(out_ptr + at, even * cos - odd * sin)
    tl.store(out_ptr + at + 1, even * sin + odd * cos)


class ModelNew(nn.Module):
    def forward(self, x, cos, sin):
        out = torch.empty_like(x)
        rope[(x.numel() // x.shape[-1],)](x, cos, sin, out, *cos.shape, num_warps=1)
        return out


def get_inputs():
    angles = torch.arange(1024)[:, None] * 10000 ** -(torch.arange(64) / 64)
    return [torch.randn(2, 32, 1024, 128), angles.cos(), angles.sin()]


def get_init_inputs():
    return []


def get_shapes(device):
    return [{"dtype": DTYPE}]
