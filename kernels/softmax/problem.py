"""Softmax over each row."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        return torch.softmax(x, dim=-1)


def get_inputs(rows=4096, cols=4096, dtype=torch.float16):
    return [torch.randn(rows, cols, dtype=dtype)]


def get_init_inputs():
    return []


def get_shapes(device):
    if device == "cpu":
        return [{"rows": 256, "cols": 2048, "dtype": torch.float32}]
    return [
        {"rows": 4096, "cols": 4096, "dtype": torch.float16},
        {"rows": 16, "cols": 32000, "dtype": torch.bfloat16, "weight": 0},
        {"rows": 37, "cols": 1023, "dtype": torch.float16, "weight": 0},
    ]
