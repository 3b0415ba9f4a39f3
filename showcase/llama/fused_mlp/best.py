"""Joint gate/up product with a division-free SiLU, then a one-wave down product."""

import torch
import triton
import triton.language as tl
from torch import nn

UP_M = 128  # tune: 64, 128
UP_N = 64  # tune: 64, 128
UP_K = 64  # tune: 32, 64
UP_WARPS = 8  # tune: 4, 8
UP_STAGES = 3  # tune: 2, 3, 4
MERGED = 1  # tune: 0, 1
DOWN_M = 128  # tune: 64, 128
DOWN_K = 64  # tune: 32, 64
DOWN_WARPS = 8  # tune: 4, 8
DOWN_STAGES = 5  # tune: 3, 4, 5


@triton.jit
def silu(x):
    half = 0.5 * x
    t = tl.inline_asm_elementwise(
        "tanh.approx.f32 $0, $1;", "=f,f", [half], dtype=tl.float32, is_pure=True, pack=1
    )
    return half * t + half


@triton.jit
def up_kernel(
    x_ptr, g_ptr, u_ptr, h_ptr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, MERGE: tl.constexpr
):
    rows = tl.program_id(1) * BM + tl.arange(0, BM)
    first = tl.program_id(0) * BN
    cols = first + tl.arange(0, BN)
    ks = tl.arange(0, BK)
    xp = x_ptr + rows[:, None] * 768 + ks[None, :]
    if MERGE:
        # One wide product: the left half of the tile is gate, the right half is up.
        j = tl.arange(0, 2 * BN)
        offset = (first + j % BN) * 768
        base = tl.where(j < BN, g_ptr + offset, u_ptr + offset)
        wp = base[None, :] + ks[:, None]
        acc = tl.zeros((BM, 2 * BN), tl.float32)
        for _ in range(768 // BK):
            acc = tl.dot(tl.load(xp), tl.load(wp), acc)
            xp += BK
            wp += BK
        gate, up = tl.split(tl.permute(tl.reshape(acc, (BM, 2, BN)), (0, 2, 1)))
    else:
        gp = g_ptr + cols[None, :] * 768 + ks[:, None]
        vp = u_ptr + cols[None, :] * 768 + ks[:, None]
        gate = tl.zeros((BM, BN), tl.float32)
        up = tl.zeros((BM, BN), tl.float32)
        for _ in range(768 // BK):
            x = tl.load(xp)
            wg = tl.load(gp)
            wu = tl.load(vp)
            gate = tl.dot(x, wg, gate)
            up = tl.dot(x, wu, up)
            xp += BK
            gp += BK
            vp += BK
    tl.store(h_ptr + rows[:, None] * 2048 + cols[None, :], (silu(gate) * up).to(tl.float16))


@triton.jit
def down_kernel(h_ptr, w_ptr, y_ptr, BM: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(1) * BM + tl.arange(0, BM)
    c0 = tl.program_id(0) * 192 + tl.arange(0, 128)
    c1 = tl.program_id(0) * 192 + 128 + tl.arange(0, 64)
    ks = tl.arange(0, BK)
    hp = h_ptr + rows[:, None] * 2048 + ks[None, :]
    wp0 = w_ptr + c0[None, :] * 2048 + ks[:, None]
    wp1 = w_ptr + c1[None, :] * 2048 + ks[:, None]
    acc0 = tl.zeros((BM, 128), tl.float32)
    acc1 = tl.zeros((BM, 64), tl.float32)
    for _ in range(2048 // BK):
        h = tl.load(hp)
        w0 = tl.load(wp0)
        w1 = tl.load(wp1)
        acc0 = tl.dot(h, w0, acc0)
        acc1 = tl.dot(h, w1, acc1)
        hp += BK
        wp0 += BK
        wp1 += BK
    yp = y_ptr + rows[:, None] * 768
    tl.store(yp + c0[None, :], acc0.to(tl.float16))
    tl.store(yp + c1[None, :], acc1.to(tl.float16))


class ModelNew(nn.Module):
    def forward(self, x, gate_weight, up_weight, down_weight):
        x = x.contiguous()
        h = x.new_empty((4096, 2048))
        up_kernel[(2048 // UP_N, 4096 // UP_M)](
            x, gate_weight.contiguous(), up_weight.contiguous(), h, UP_M, UP_N, UP_K, MERGED,
            num_warps=UP_WARPS, num_stages=UP_STAGES,
        )
        y = torch.empty_like(x)
        down_kernel[(4, 4096 // DOWN_M)](
            h, down_weight.contiguous(), y, DOWN_M, DOWN_K,
            num_warps=DOWN_WARPS, num_stages=DOWN_STAGES,
        )
        return y
