"""A linear layer in FP8, with a scale for each 1×128 block of the input and each 128×128 of the weight."""

import torch
from torch import nn

BLOCK = 128
FP8 = torch.float8_e4m3fn


class Model(nn.Module):
    def forward(self, x, x_scales, weight, weight_scales):
        x = x.to(x_scales.dtype) * x_scales.repeat_interleave(BLOCK, dim=1)
        scales = weight_scales.repeat_interleave(BLOCK, dim=0).repeat_interleave(BLOCK, dim=1)
        return (x @ (weight.to(scales.dtype) * scales).T).bfloat16()


def quantised(rows, cols, block_rows, size):
    """Return random values in FP8 and their scales. Each block has its own magnitude, and fills the range."""
    blocks = torch.randn(rows // block_rows, block_rows, cols // BLOCK, BLOCK)
    blocks *= size * (torch.randn(rows // block_rows, 1, cols // BLOCK, 1) / 2).exp()
    scales = blocks.abs().amax(dim=(1, 3), keepdim=True) / torch.finfo(FP8).max
    return (blocks / scales).view(rows, cols).to(FP8), scales.view(rows // block_rows, cols // BLOCK)


def get_inputs(rows=1024, k=7168, n=4096):
    return [*quantised(rows, k, 1, 1.0), *quantised(n, k, BLOCK, k**-0.5)]


def get_init_inputs():
    return []


def get_fixed_inputs():
    return [2, 3]


def get_shapes(device):
    if device == "cpu":
        return [{"rows": 16, "k": 512, "n": 256}]
    # The layers are those of an expert of DeepSeek-V3. The weights even out the shapes' shares of the time.
    return [
        {"rows": 16, "k": 7168, "n": 4096, "weight": 6},
        {"rows": 128, "k": 2048, "n": 7168, "weight": 6},
        {"rows": 1024, "k": 7168, "n": 4096, "weight": 2},
        {"rows": 4096, "k": 2048, "n": 7168},
    ]


def get_ranges(device):
    return {"rows": (1, 32 if device == "cpu" else 4096)}
