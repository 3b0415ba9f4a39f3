"""A linear layer with 4-bit weights, which have a scale and a zero point for each group of 128."""

import torch
from torch import nn

GROUP = 128


class Model(nn.Module):
    def forward(self, x, packed, zeros, scales):
        levels = torch.stack([packed & 15, packed >> 4], dim=-1).view(len(packed), -1, GROUP)
        weight = (levels.to(x.dtype) - zeros.to(x.dtype)[..., None]) * scales[..., None]
        return x @ weight.flatten(1).T


def get_inputs(rows=16, k=4096, n=4096, dtype=torch.bfloat16):
    return [
        torch.randn(rows, k, dtype=dtype),
        torch.randint(256, [n, k // 2], dtype=torch.uint8),  # the low four bits hold the even column
        torch.randint(16, [n, k // GROUP], dtype=torch.uint8),
        ((torch.randn(n, k // GROUP) / 2).exp() / 256).to(dtype),
    ]


def get_init_inputs():
    return []


def get_structured_inputs():
    return {2: "zero points, from 0 to 15"}


def get_fixed_inputs():
    return [1, 2, 3]


def get_shapes(device):
    if device == "cpu":
        return [{"rows": 4, "k": 512, "n": 256, "dtype": torch.float32}]
    # The layers are those of Llama 3 8B.
    return [
        {"rows": 1, "k": 4096, "n": 14336, "dtype": torch.bfloat16, "weight": 2},
        {"rows": 16, "k": 14336, "n": 4096, "dtype": torch.bfloat16, "weight": 2},
        {"rows": 64, "k": 4096, "n": 4096, "dtype": torch.bfloat16, "weight": 2},
        {"rows": 256, "k": 4096, "n": 14336, "dtype": torch.bfloat16},
    ]


def get_ranges(device):
    return {"rows": (1, 32 if device == "cpu" else 256)}
