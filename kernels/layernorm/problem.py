"""LayerNorm over each row, with a learned scale and shift."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, cols):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(cols))
        self.bias = nn.Parameter(torch.zeros(cols))

    def forward(self, x):
        return nn.functional.layer_norm(x, self.weight.shape, self.weight.to(x.dtype), self.bias.to(x.dtype))


def get_inputs(rows=4096, cols=2048, dtype=torch.float16):
    return [torch.randn(rows, cols, dtype=dtype)]


def get_init_inputs(cols=2048):
    return [cols]


def get_shapes(device):
    if device == "cpu":
        return [{"rows": 256, "cols": 2048, "dtype": torch.float32}]
    return [
        {"rows": 4096, "cols": 2048, "dtype": torch.float16},
        {"rows": 512, "cols": 8192, "dtype": torch.bfloat16, "weight": 0},
        {"rows": 37, "cols": 1023, "dtype": torch.float16, "weight": 0},
    ]
