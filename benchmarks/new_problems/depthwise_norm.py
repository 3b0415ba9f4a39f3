"""The start of a ConvNeXt block: a depthwise 7 × 7 convolution, and LayerNorm over the channels."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 7, padding=3, groups=channels)
        self.norm = nn.LayerNorm(channels, eps=1e-6)

    def forward(self, x):
        return self.norm(self.conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)).contiguous()


def get_inputs(batch=64, side=28, channels=192):
    return [torch.randn(batch, side, side, channels)]


def get_init_inputs(channels=192):
    return [channels]


def get_shapes(device):
    return [{"batch": 1, "side": 8} if device == "cpu" else {"dtype": torch.bfloat16}]
