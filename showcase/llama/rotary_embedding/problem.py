"""rotate of llama, at blocks.0.attention: rotate and 11 more.

The model waits for its host, so a kernel is kept only if `forward` is also cheap to call: with few launches,
sizes as plain constants, and no descriptors, reshapes or other Python that it can do without. On the host,
`triton.cdiv` and `triton.next_power_of_2` take microseconds, and each argument of a launch adds to its cost.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def forward(self, x, cos, sin):
        t1 = x[..., 0::2]
        t2 = x[..., 1::2]
        t3 = t1 * cos
        t4 = t2 * sin
        t5 = t3 - t4
        t6 = t1 * sin
        t7 = t2 * cos
        t8 = t6 + t7
        t9 = torch.stack((t5, t8), dim=-1)
        t10 = t9.flatten(-2)
        return t10


def get_inputs():
    return [
        (torch.randn((3145728,)) * 0.58).to(torch.float16).as_strided((8, 12, 512, 64), (393216, 64, 768, 1), 0),
        (torch.randn((512, 32)) * 0.72 + 0.35).to(torch.float16),
        (torch.randn((512, 32)) * 0.58 + 0.17).to(torch.float16),
    ]


def get_init_inputs():
    return []
