"""Softmax over long float32 rows."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        return torch.softmax(x, dim=-1)


def get_inputs(rows=4096, cols=65536):
    return [torch.randn(rows, cols)]


def get_init_inputs():
    return []


def get_shapes(device):
    return [{"rows": 8}] if device == "cpu" else [{}]
