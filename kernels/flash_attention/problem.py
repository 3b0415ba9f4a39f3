"""Causal self-attention."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, q, k, v):
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def get_inputs(batch=2, heads=32, length=1024, dim=64, dtype=torch.float16):
    return [torch.randn(batch, heads, length, dim, dtype=dtype) for _ in range(3)]


def get_init_inputs():
    return []


def get_shapes(device):
    if device == "cpu":
        return [{"batch": 1, "heads": 4, "length": 256, "dim": 64, "dtype": torch.float32}]
    return [
        {"batch": 2, "heads": 32, "length": 1024, "dim": 64, "dtype": torch.float16},
        {"batch": 1, "heads": 8, "length": 2048, "dim": 128, "dtype": torch.bfloat16, "weight": 0},
        {"batch": 3, "heads": 5, "length": 333, "dim": 64, "dtype": torch.float16, "weight": 0},
    ]
