"""A 4096³ fp16 product, with its tiles visited in groups."""

import torch
import triton
import triton.language as tl

BLOCK_M = 64  # tune: 32, 64, 128, 256
BLOCK_N = 64  # tune: 32, 64, 128, 256
BLOCK_K = 32  # tune: 32, 64, 128
GROUP = 1  # tune: 1, 8
WARPS = 4  # tune: 4, 8
STAGES = 2  # tune: 2, 3, 4, 5


@triton.jit
def matmul(a_ptr, b_ptr, out_ptr, size, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, G: tl.constexpr):
    tile, tiles_in_group = tl.program_id(0), G * (size // N)
    rows = (tile // tiles_in_group * G + tile % G) * M + tl.arange(0, M)[:, None]
    cols = tile % tiles_in_group // G * N + tl.arange(0, N)[None, :]
    total = tl.zeros([M, N], tl.float32)
    for start in range(0, size, K):
        inner = start + tl.arange(0, K)
        a = tl.load(a_ptr + rows * size + inner[None, :])
        b = tl.load(b_ptr + inner[:, None] * size + cols)
        total = tl.dot(a, b, total)
    tl.store(out_ptr + rows * size + cols, total)


def inputs():
    return [torch.randn(4096, 4096, dtype=torch.float16, device="cuda") for _ in range(2)]


def reference(a, b):
    return a @ b


def run(a, b):
    out, size = torch.empty_like(a), a.shape[0]
    grid = (size // BLOCK_M * (size // BLOCK_N),)
    matmul[grid](a, b, out, size, BLOCK_M, BLOCK_N, BLOCK_K, GROUP, num_warps=WARPS, num_stages=STAGES)
    return out
