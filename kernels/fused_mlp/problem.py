"""The SwiGLU feed-forward block of LLaMA."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def get_inputs(rows=2048, width=2048):
    return [torch.randn(rows, width)]


def get_init_inputs(width=2048, hidden=5504):
    return [width, hidden]


def get_shapes(device):
    if device == "cpu":
        return [{"rows": 128, "width": 256, "hidden": 688, "dtype": torch.float32}]
    return [
        {"rows": 2048, "width": 2048, "hidden": 5504, "dtype": torch.float16},
        {"rows": 16, "width": 4096, "hidden": 11008, "dtype": torch.bfloat16, "weight": 0},
        {"rows": 129, "width": 257, "hidden": 1023, "dtype": torch.float16, "weight": 0},
    ]
