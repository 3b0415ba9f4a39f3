"""A model to copy and change. It can be named in three ways:

evolve profile template.py                          # through get_inputs and get_init_inputs
evolve profile template.py:Model --input 32x256     # through its class
evolve profile template.py:serve                    # through a function that drives it
"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, width=256):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mix = nn.Linear(width, width)

    def forward(self, x):
        return torch.softmax(self.mix(self.norm(x)), dim=-1)


def get_inputs():
    return [torch.randn(32, 256)]


def get_init_inputs():
    return []


def serve(device):
    """Returns the model, and a driver that uses it as your program does."""

    def drive(model):
        # Draw the inputs in here. The generators are seeded anew for each check.
        x = torch.randn(32, 256, device=device)
        for _ in range(4):
            x = model(x)

    return Model().to(device).eval(), drive
