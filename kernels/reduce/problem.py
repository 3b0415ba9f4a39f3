"""The sum of each row."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        return x.sum(dim=-1)


def get_inputs(rows=8192, cols=8192, dtype=torch.float16):
    return [torch.randn(rows, cols, dtype=dtype)]


def get_init_inputs():
    return []


def get_shapes(device):
    if device == "cpu":
        return [{"rows": 256, "cols": 2048, "dtype": torch.float32}]
    return [
        {"rows": 8192, "cols": 8192, "dtype": torch.float16},
        {"rows": 512, "cols": 14336, "dtype": torch.bfloat16, "weight": 0},
        {"rows": 37, "cols": 1023, "dtype": torch.float16, "weight": 0},
    ]
