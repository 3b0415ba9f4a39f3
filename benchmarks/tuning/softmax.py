"""An fp16 softmax over 4096 rows of 8192, in two passes."""

import torch
import triton
import triton.language as tl

BLOCK = 256  # tune: 128, 256, 512, 1024, 2048, 4096
ROWS = 1  # tune: 1, 2, 4
KEEP = ""  # tune: "", "evict_last"
WARPS = 4  # tune: 2, 4, 8, 16, 32
STAGES = 1  # tune: 1, 2, 3


@triton.jit
def softmax(
    x_ptr, out_ptr, cols, BLOCK: tl.constexpr, ROWS: tl.constexpr, KEEP: tl.constexpr, STAGES: tl.constexpr
):
    tile = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * cols + tl.arange(0, BLOCK)[None, :]
    peak = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    for start in tl.range(0, cols, BLOCK, num_stages=STAGES):
        x = tl.load(x_ptr + tile + start, eviction_policy=KEEP).to(tl.float32)
        higher = tl.maximum(peak, tl.max(x, axis=1))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(x - higher[:, None]), axis=1)
        peak = higher
    for start in tl.range(0, cols, BLOCK, num_stages=STAGES):
        x = tl.load(x_ptr + tile + start).to(tl.float32)
        tl.store(out_ptr + tile + start, tl.exp(x - peak[:, None]) / total[:, None])


def inputs():
    return [torch.randn(4096, 8192, dtype=torch.float16, device="cuda")]


def reference(x):
    return x.softmax(dim=1)


def run(x):
    out = torch.empty_like(x)
    softmax[(x.shape[0] // ROWS,)](x, out, x.shape[1], BLOCK, ROWS, KEEP, STAGES, num_warps=WARPS)
    return out
