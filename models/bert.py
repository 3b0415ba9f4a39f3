"""BERT's encoder in plain PyTorch, at the base size."""

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY = 30522


class AddAndNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width, eps=1e-12)

    def forward(self, x, update):
        return self.norm(x + update)


class Layer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.feed_forward = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.after_attention, self.after_feed_forward = AddAndNorm(width), AddAndNorm(width)

    def forward(self, x):
        heads = (one(x).unflatten(-1, (self.heads, -1)) for one in (self.query, self.key, self.value))
        mixed = F.scaled_dot_product_attention(*(one.transpose(1, 2) for one in heads))
        x = self.after_attention(x, self.out(mixed.transpose(1, 2).flatten(2)))
        return self.after_feed_forward(x, self.feed_forward(x))


class Model(nn.Module):
    def __init__(self, width=768, layers=12, heads=12, vocabulary=VOCABULARY, longest=512):
        super().__init__()
        self.words = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(longest, width)
        self.norm = nn.LayerNorm(width, eps=1e-12)
        self.layers = nn.Sequential(*(Layer(width, heads) for _ in range(layers)))

    def forward(self, tokens):
        return self.layers(self.norm(self.words(tokens) + self.positions.weight[: tokens.shape[1]]))


def get_inputs(batch=8, length=512):
    return [torch.randint(VOCABULARY, (batch, length))]


def get_init_inputs():
    return []


def get_shapes(device):
    return [{"batch": 1, "length": 128}] if device == "cpu" else [{"dtype": torch.float16}]
