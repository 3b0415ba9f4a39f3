"""One decoding step of multi-head latent attention. All heads share one cache, which is key and value."""

import torch
from torch import nn

LATENT, ROTARY, HEADS = 512, 64, 16


class Model(nn.Module):
    def forward(self, query, cache, lengths):
        scores = (query @ cache.transpose(1, 2)).float() * 192**-0.5
        is_past_the_end = torch.arange(cache.shape[1], device=cache.device) >= lengths[:, None, None]
        weights = scores.masked_fill(is_past_the_end, -torch.inf).softmax(dim=-1)
        return weights.to(cache.dtype) @ cache[..., :LATENT]


def get_inputs(batch=32, slots=2048, dtype=torch.bfloat16):
    lengths = torch.linspace(slots / 8, slots, batch).int()[torch.randperm(batch)]
    width = LATENT + ROTARY
    return [
        torch.randn(batch, HEADS, width, dtype=dtype),
        torch.randn(batch, slots, width, dtype=dtype),
        lengths,
    ]


def get_init_inputs():
    return []


def get_structured_inputs():
    return {2: "lengths from 1 to the number of slots, in any order"}


def get_shapes(device):
    return [{"batch": 4, "slots": 64} if device == "cpu" else {}]
