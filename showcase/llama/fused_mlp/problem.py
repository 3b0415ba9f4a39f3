"""FeedForward of llama, at blocks.0.feed_forward and 11 more.

The model waits for its host, so a kernel is kept only if `forward` is also cheap to call: with few launches,
sizes as plain constants, and no descriptors, reshapes or other Python that it can do without. On the host,
`triton.cdiv` and `triton.next_power_of_2` take microseconds, and each argument of a launch adds to its cost.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def forward(self, x, gate_weight, up_weight, down_weight):
        t1 = F.linear(x, gate_weight, None)
        t2 = F.silu(t1, inplace=False)
        t3 = F.linear(x, up_weight, None)
        t4 = t2 * t3
        t5 = F.linear(t4, down_weight, None)
        return t5


def get_inputs():
    return [
        (torch.randn((8, 512, 768)) * 1).to(torch.float16),
        (torch.randn((2048, 768)) * 0.021).to(torch.float16),
        (torch.randn((2048, 768)) * 0.021).to(torch.float16),
        (torch.randn((768, 2048)) * 0.013).to(torch.float16),
    ]


def get_init_inputs():
    return []


def get_structured_inputs():
    return [1, 2, 3]
