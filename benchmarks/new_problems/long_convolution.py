"""Hyena's gated causal convolution. Each channel has a filter that is as long as the sequence."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, channels, length):
        super().__init__()
        self.filters = nn.Parameter(torch.randn(channels, length) / length**0.5)

    def forward(self, x, gate):
        length, wide = x.shape[-1], torch.promote_types(x.dtype, torch.float32)
        spectrum = torch.fft.rfft(x.to(wide), 2 * length) * torch.fft.rfft(self.filters.to(wide), 2 * length)
        return torch.fft.irfft(spectrum)[..., :length].to(x.dtype) * gate


def get_inputs(batch=8, channels=384, length=4096):
    return [torch.randn(batch, channels, length), torch.randn(batch, channels, length)]


def get_init_inputs(channels=384, length=4096):
    return [channels, length]


def get_shapes(device):
    small = {"batch": 2, "channels": 8, "length": 256}
    return [{**(small if device == "cpu" else {}), "dtype": torch.bfloat16}]
