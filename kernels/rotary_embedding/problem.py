"""Rotary position embedding, which turns each pair of neighbouring features by an angle."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x, cos, sin):
        even, odd = x[..., 0::2], x[..., 1::2]
        return torch.stack((even * cos - odd * sin, even * sin + odd * cos), dim=-1).flatten(-2)


def get_inputs(batch=2, heads=32, length=1024, dim=128, dtype=torch.float16):
    angles = 2 * torch.pi * torch.rand(length, dim // 2)
    return [
        torch.randn(batch, heads, length, dim, dtype=dtype),
        angles.cos().to(dtype),
        angles.sin().to(dtype),
    ]


def get_init_inputs():
    return []


def get_shapes(device):
    if device == "cpu":
        return [{"batch": 1, "heads": 8, "length": 512, "dim": 128, "dtype": torch.float32}]
    return [
        {"batch": 2, "heads": 32, "length": 1024, "dim": 128, "dtype": torch.float16},
        {"batch": 1, "heads": 8, "length": 4096, "dim": 64, "dtype": torch.bfloat16, "weight": 0},
        {"batch": 3, "heads": 5, "length": 333, "dim": 80, "dtype": torch.float16, "weight": 0},
    ]
