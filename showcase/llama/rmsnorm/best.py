"""RMSNorm in one pass: a warp keeps its row in registers as three pieces of 256."""

import torch
import triton
import triton.language as tl
from torch import nn

ROWS = 4  # tune: 1, 2, 4, 8, 16, 32
WARPS = 4  # tune: 1, 2, 4, 8, 16
POLICY = 1  # tune: 0, 1, 2, 3, 4, 5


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
def _write(ptr, value, POLICY: tl.constexpr):
    if POLICY >= 3:
        tl.store(ptr, value, cache_modifier=".cs")
    else:
        tl.store(ptr, value)


@triton.jit
def rmsnorm_kernel(x_ptr, w_ptr, out_ptr, ROWS: tl.constexpr, POLICY: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    cols = tl.arange(0, 256)[None, :]
    offs = rows[:, None] * 768 + cols
    wp = w_ptr + tl.broadcast_to(cols, (ROWS, 256))

    a = _read(x_ptr + offs, POLICY)
    b = _read(x_ptr + offs + 256, POLICY)
    c = _read(x_ptr + offs + 512, POLICY)
    wa = tl.load(wp)
    wb = tl.load(wp + 256)
    wc = tl.load(wp + 512)

    af = a.to(tl.float32)
    bf = b.to(tl.float32)
    cf = c.to(tl.float32)
    total = tl.sum(af * af + bf * bf + cf * cf, axis=1)
    scale = tl.rsqrt(total * (1.0 / 768.0) + 1e-05)[:, None]

    _write(out_ptr + offs, (af * scale).to(a.dtype) * wa, POLICY)
    _write(out_ptr + offs + 256, (bf * scale).to(a.dtype) * wb, POLICY)
    _write(out_ptr + offs + 512, (cf * scale).to(a.dtype) * wc, POLICY)


class ModelNew(nn.Module):
    def forward(self, x, weight):
        x = x.contiguous()
        out = torch.empty_like(x)
        rmsnorm_kernel[(4096 // ROWS,)](x, weight, out, ROWS, POLICY, num_warps=WARPS)
        return out
