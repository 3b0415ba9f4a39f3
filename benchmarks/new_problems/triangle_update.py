"""AlphaFold's triangle multiplicative update, over the outgoing edges of a matrix of pairs."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm_in = nn.LayerNorm(channels)
        self.project_in = nn.Linear(channels, 5 * channels, bias=False)
        self.norm_out = nn.LayerNorm(channels)
        self.project_out = nn.Linear(channels, channels, bias=False)

    def forward(self, pairs):
        left, left_gate, right, right_gate, gate = self.project_in(self.norm_in(pairs)).chunk(5, dim=-1)
        mixed = torch.einsum("ikc,jkc->ijc", left * left_gate.sigmoid(), right * right_gate.sigmoid())
        return self.project_out(self.norm_out(mixed)) * gate.sigmoid()


def get_inputs(residues=256, channels=128):
    return [torch.randn(residues, residues, channels)]


def get_init_inputs(channels=128):
    return [channels]


def get_shapes(device):
    return [{"residues": 16} if device == "cpu" else {"dtype": torch.bfloat16}]
