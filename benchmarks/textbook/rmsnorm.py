"""RMSNorm, with one program for each row."""

import torch
import triton
import triton.language as tl
from torch import nn

DTYPE = torch.float16


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return nn.functional.rms_norm(x, self.weight.shape, self.weight, 1e-6)


@triton.jit
def rmsnorm(x_ptr, weight_ptr, out_ptr, WIDTH: tl.constexpr):
    cols = tl.arange(0, WIDTH)
    x = tl.load(x_ptr + tl.program_id(0) * WIDTH + cols).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, axis=0) / WIDTH + 1e-6)
    tl.store(out_ptr + tl.program_id(0) * WIDTH + cols, x * scale * tl.load(weight_ptr + cols))


class ModelNew(Model):
    def forward(self, x):
        out = torch.empty_like(x)
        rmsnorm[(x.shape[0],)](x, self.weight, out, x.shape[1], num_warps=8)
        return out


def get_inputs():
    return [torch.randn(4096, 4096)]


def get_init_inputs():
    return [4096]


def get_shapes(device):
    return [{"dtype": DTYPE}]
