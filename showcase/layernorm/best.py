"""Persistent programs keep the parameters in registers and prefetch their next tile of rows."""

import torch
import triton
import triton.language as tl
from torch import nn

TILE = 2  # tune: 1, 2, 4
WARPS = 4  # tune: 2, 4, 8
PER_SM = 4  # tune: 2, 3, 4, 6, 8, 16
LOAD_MODE = 1  # tune: 0, 1
STORE_MODE = 0  # tune: 0, 1, 2


@triton.jit
def persistent_kernel(
    x_ptr, weight_ptr, bias_ptr, out_ptr,
    TILES: tl.constexpr, PROGRAMS: tl.constexpr, COLS: tl.constexpr, TILE: tl.constexpr,
    LOAD_POLICY: tl.constexpr, STORE_POLICY: tl.constexpr, STORE_CACHE: tl.constexpr,
):
    SIZE: tl.constexpr = TILE * COLS
    pid = tl.program_id(0)
    columns = tl.arange(0, COLS)[None, :]
    offsets = tl.arange(0, TILE)[:, None] * COLS + columns

    current = tl.load(x_ptr + pid * SIZE + offsets, eviction_policy=LOAD_POLICY)
    weight = tl.load(weight_ptr + columns)
    bias = tl.load(bias_ptr + columns)

    for tile in range(pid, TILES, PROGRAMS):
        ahead = tile + PROGRAMS
        upcoming = tl.load(x_ptr + ahead * SIZE + offsets, mask=ahead < TILES, eviction_policy=LOAD_POLICY)
        x = current.to(tl.float32)
        mean = tl.sum(x, axis=1) * (1.0 / COLS)
        centred = x - mean[:, None]
        scale = tl.rsqrt(tl.sum(centred * centred, axis=1) * (1.0 / COLS) + 1e-5)
        y = centred * scale[:, None] * weight.to(tl.float32) + bias.to(tl.float32)
        tl.store(
            out_ptr + tile * SIZE + offsets, y.to(out_ptr.dtype.element_ty),
            cache_modifier=STORE_CACHE, eviction_policy=STORE_POLICY,
        )
        current = upcoming


@triton.jit
def layernorm_kernel(x_ptr, weight_ptr, bias_ptr, out_ptr, cols, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * cols
    out_ptr += row * cols
    lanes = tl.arange(0, BLOCK)

    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, cols, BLOCK):
        sums += tl.load(x_ptr + start + lanes, mask=start + lanes < cols, other=0).to(tl.float32)
    mean = tl.sum(sums, axis=0) / cols

    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, cols, BLOCK):
        inside = start + lanes < cols
        centred = tl.load(x_ptr + start + lanes, mask=inside, other=0).to(tl.float32) - mean
        squares += tl.where(inside, centred * centred, 0)
    scale = tl.rsqrt(tl.sum(squares, axis=0) / cols + 1e-5)

    for start in range(0, cols, BLOCK):
        inside = start + lanes < cols
        x = tl.load(x_ptr + start + lanes, mask=inside).to(tl.float32)
        weight = tl.load(weight_ptr + start + lanes, mask=inside)
        bias = tl.load(bias_ptr + start + lanes, mask=inside)
        tl.store(out_ptr + start + lanes, (x - mean) * scale * weight + bias, mask=inside)


class ModelNew(nn.Module):
    def __init__(self, cols):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(cols))
        self.bias = nn.Parameter(torch.zeros(cols))
        self.sms = 0

    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        rows, cols = x.shape
        if cols == 2048 and rows % TILE == 0 and 0 < rows * cols < 2**30:
            if not self.sms:
                self.sms = torch.cuda.get_device_properties(x.device).multi_processor_count
            tiles = rows // TILE
            programs = triton.cdiv(tiles, triton.cdiv(tiles, self.sms * PER_SM))
            persistent_kernel[(programs,)](
                x, self.weight, self.bias, out,
                TILES=tiles, PROGRAMS=programs, COLS=cols, TILE=TILE,
                LOAD_POLICY="evict_first" if LOAD_MODE else "",
                STORE_POLICY="evict_first" if STORE_MODE == 1 else "",
                STORE_CACHE=".cs" if STORE_MODE == 2 else "",
                num_warps=WARPS, num_stages=1,
            )
        else:
            layernorm_kernel[(rows,)](x, self.weight, self.bias, out, cols, BLOCK=256, num_warps=4)
        return out
