"""Sinkhorn's iteration in the log domain, as SuperGlue uses it to match two sets of keypoints."""

import torch
from torch import nn

ITERATIONS = 10


class Model(nn.Module):
    def forward(self, scores):
        for _ in range(ITERATIONS):
            scores = scores.log_softmax(dim=2).log_softmax(dim=1)
        return scores


def get_inputs(batch=96, points=256):
    return [torch.randn(batch, points, points)]


def get_init_inputs():
    return []


def get_shapes(device):
    return [{"batch": 2, "points": 64} if device == "cpu" else {}]
