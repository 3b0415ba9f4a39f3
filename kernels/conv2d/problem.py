"""The first convolution of AlexNet."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 96, kernel_size=11, stride=4, padding=2)

    def forward(self, x):
        return self.conv(x)


def get_inputs(batch=100):
    return [torch.randn(batch, 3, 224, 224)]


def get_init_inputs():
    return []


def get_shapes(device):
    return [{"batch": 1}] if device == "cpu" else [{}]
