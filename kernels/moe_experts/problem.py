"""The SwiGLU experts of a mixture-of-experts layer, for tokens that have been routed unevenly."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, experts, width, hidden):
        super().__init__()
        self.gate_up = nn.Parameter(torch.randn(experts, 2 * hidden, width) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts, width, hidden) / hidden**0.5)

    def forward(self, x, chosen, shares):
        out = x.new_zeros(*chosen.shape, x.shape[1])
        for expert in range(len(self.down)):
            tokens, slots = torch.where(chosen == expert)
            gate, up = (x[tokens] @ self.gate_up[expert].T).chunk(2, dim=-1)
            out[tokens, slots] = (nn.functional.silu(gate) * up) @ self.down[expert].T
        return (out * shares[..., None]).sum(dim=1)


def get_inputs(tokens=256, experts=40, top=8, width=1536, dtype=torch.bfloat16):
    # An expert's popularity falls with its rank, as in Zipf's law, and the ranks change from call to call.
    logits = torch.randn(tokens, experts) - (torch.randperm(experts) + 1.0).log()
    best, chosen = logits.topk(top)
    return [torch.randn(tokens, width, dtype=dtype), chosen.int(), best.softmax(dim=-1).to(dtype)]


def get_init_inputs(experts=40, width=1536, hidden=512):
    return [experts, width, hidden]


def get_structured_inputs():
    return {1: "each token's experts, which are distinct"}


def get_shapes(device):
    if device == "cpu":
        return [{"tokens": 16, "experts": 6, "top": 2, "width": 128, "hidden": 64, "dtype": torch.float32}]
    # The layer is that of Granite 3.0 3B-A800M. The weights even out the shapes' shares of the time.
    return [
        {"tokens": 1, "dtype": torch.bfloat16, "weight": 8},
        {"tokens": 32, "dtype": torch.bfloat16, "weight": 4},
        {"tokens": 512, "dtype": torch.bfloat16, "weight": 2},
        {"tokens": 4096, "dtype": torch.bfloat16},
    ]


def get_ranges(device):
    return {"tokens": (1, 32 if device == "cpu" else 4096)}
