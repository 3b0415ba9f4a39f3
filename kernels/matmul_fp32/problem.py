"""The product of two float32 matrices."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, a, b):
        return a @ b


def get_inputs(size=4096):
    return [torch.randn(size, size), torch.randn(size, size)]


def get_init_inputs():
    return []


def get_shapes(device):
    return [{"size": 384}] if device == "cpu" else [{}]
