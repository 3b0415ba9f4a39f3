"""Late-interaction retrieval: each query token takes its best match in a document, and those are summed."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, queries, documents):
        similarities = torch.einsum("qid,njd->qnij", queries, documents)
        return similarities.amax(dim=-1).float().sum(dim=-1)


def get_inputs(count=1000, dtype=torch.float16):
    return [torch.randn(8, 32, 128, dtype=dtype) / 4, torch.randn(count, 180, 128, dtype=dtype) / 4]


def get_init_inputs():
    return []


def get_shapes(device):
    return [{"count": 10} if device == "cpu" else {}]
