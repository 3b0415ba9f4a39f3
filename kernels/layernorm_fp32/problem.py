"""LayerNorm over the last three dimensions of a float32 batch, with a learned scale and shift."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.norm = nn.LayerNorm(shape)

    def forward(self, x):
        return self.norm(x)


def get_inputs(batch=16, features=64, side=256):
    return [torch.randn(batch, features, side, side)]


def get_init_inputs(features=64, side=256):
    return [(features, side, side)]


def get_shapes(device):
    return [{"side": 16}] if device == "cpu" else [{}]
