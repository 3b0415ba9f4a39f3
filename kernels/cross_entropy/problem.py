"""The mean cross-entropy of logits against class labels."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, logits, labels):
        return nn.functional.cross_entropy(logits, labels)


def get_inputs(rows=4096, classes=32000, dtype=torch.float16):
    return [torch.randn(rows, classes, dtype=dtype), torch.randint(classes, (rows,))]


def get_init_inputs():
    return []


def get_shapes(device):
    if device == "cpu":
        return [{"rows": 256, "classes": 2048, "dtype": torch.float32}]
    return [
        {"rows": 4096, "classes": 32000, "dtype": torch.float16},
        {"rows": 128, "classes": 128256, "dtype": torch.bfloat16, "weight": 0},
        {"rows": 37, "classes": 50257, "dtype": torch.float16, "weight": 0},
    ]
