# optional seed
"""Each program turns a block of pairs."""

import torch
import triton
import triton.language as tl
from torch import nn

BLOCK = 256  # tune: 128, 256, 512, 1024, 2048
WARPS = 4  # tune: 1, 2, 4, 8


@triton.jit
def rotary_kernel(x_ptr, cos_ptr, sin_ptr, out_ptr, pairs, angles, BLOCK: tl.constexpr):
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = pair < pairs
    even = tl.load(x_ptr + 2 * pair, mask=inside).to(tl.float32)
    odd = tl.load(x_ptr + 2 * pair + 1, mask=inside).to(tl.float32)
    cos = tl.load(cos_ptr + pair % angles).to(tl.float32)
    sin = tl.load(sin_ptr + pair % angles).to(tl.float32)
    tl.store(out_ptr + 2 * pair, even * cos - odd * sin, mask=inside)
    tl.store(out_ptr + 2 * pair + 1, even * sin + odd * cos, mask=inside)


class Kernel(nn.Module):
    def forward(self, x, cos, sin):
        x, cos, sin = x.contiguous(), cos.contiguous(), sin.contiguous()
        out = torch.empty_like(x)
        pairs = x.numel() // 2
        rotary_kernel[(triton.cdiv(pairs, BLOCK),)](
            x, cos, sin, out, pairs, cos.numel(), BLOCK, num_warps=WARPS
        )
        return out


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = Kernel()

    def forward(self, x, cos, sin):
        return self.kernel.forward(x, cos.to(x.dtype).reshape(-1, cos.shape[-1]), sin.to(x.dtype).reshape(-1, sin.shape[-1]))
