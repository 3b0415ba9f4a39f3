"""The product of two matrices."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, a, b):
        return a @ b


def get_inputs(m=4096, k=4096, n=4096, dtype=torch.float16):
    return [torch.randn(m, k, dtype=dtype), torch.randn(k, n, dtype=dtype)]


def get_init_inputs():
    return []


def get_shapes(device):
    if device == "cpu":
        return [{"m": 384, "k": 384, "n": 384, "dtype": torch.float32}]
    return [
        {"m": 4096, "k": 4096, "n": 4096, "dtype": torch.float16},
        {"m": 512, "k": 4096, "n": 11008, "dtype": torch.bfloat16, "weight": 0},
        {"m": 129, "k": 1023, "n": 257, "dtype": torch.float16, "weight": 0},
    ]
