"""RMSNorm of llama, at blocks.0.attention_norm and 24 more.

The model waits for its host, so a kernel is kept only if `forward` is also cheap to call: with few launches,
sizes as plain constants, and no descriptors, reshapes or other Python that it can do without. On the host,
`triton.cdiv` and `triton.next_power_of_2` take microseconds, and each argument of a launch adds to its cost.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def forward(self, x, weight):
        t1 = x.float()
        t2 = t1.pow(2)
        t3 = t2.mean(-1, keepdim=True)
        t4 = t3 + 1e-05
        t5 = torch.rsqrt(t4)
        t6 = t1 * t5
        t7 = t6.type_as(x)
        t8 = t7 * weight
        return t8


def get_inputs():
    return [
        (torch.randn((8, 512, 768)) * 1).to(torch.float16),
        (torch.randn((768,)) * 0.5 + 1).to(torch.float16),
    ]


def get_init_inputs():
    return []


def get_structured_inputs():
    return [1]
