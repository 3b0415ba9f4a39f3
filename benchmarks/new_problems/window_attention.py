"""Swin's attention within 7 × 7 windows of an image, with a learned bias for each head and pair of places."""

import torch
from torch import nn

WINDOW, HEAD_SIZE = 7, 32


class Model(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(heads, WINDOW**2, WINDOW**2))

    def forward(self, qkv):
        batch, side, _, _, heads, _ = qkv.shape
        across = side // WINDOW
        windows = qkv.view(batch, across, WINDOW, across, WINDOW, 3, heads, HEAD_SIZE)
        query, key, value = windows.permute(5, 0, 1, 3, 6, 2, 4, 7).reshape(
            3, -1, heads, WINDOW**2, HEAD_SIZE
        )
        scores = query @ key.transpose(-1, -2) * HEAD_SIZE**-0.5 + self.bias
        mixed = (scores.softmax(dim=-1) @ value).view(batch, across, across, heads, WINDOW, WINDOW, HEAD_SIZE)
        return mixed.permute(0, 1, 4, 2, 5, 3, 6).reshape(batch, side, side, heads * HEAD_SIZE)


def get_inputs(batch=32, side=28, heads=6):
    return [torch.randn(batch, side, side, 3, heads, HEAD_SIZE)]


def get_init_inputs(heads=6):
    return [heads]


def get_shapes(device):
    return [{"batch": 1, "side": 14} if device == "cpu" else {"dtype": torch.float16}]
