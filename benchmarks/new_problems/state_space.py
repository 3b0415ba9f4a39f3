"""Mamba-2's scan: state = state * exp(-step) + step * x ⊗ b, and y = state · c. Heads share b and c."""

import torch
from torch import nn

CHUNK = 256


class Model(nn.Module):
    def forward(self, x, raw_steps, b, c):
        batch, _, heads, head_size = x.shape
        steps = nn.functional.softplus(raw_steps - 4)
        is_later = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=x.device).triu(1)[..., None]
        state = x.new_zeros(batch, heads, head_size, b.shape[-1])
        chunks = []
        for xs, step, bs, cs in zip(*(whole.split(CHUNK, dim=1) for whole in (x, steps, b, c)), strict=True):
            elapsed = step.cumsum(dim=1)
            decay = (elapsed[:, None] - elapsed[:, :, None]).masked_fill(is_later, -torch.inf).exp()
            scores = ((cs @ bs.mT)[..., None] * decay * step[:, None]).to(x.dtype)
            carried = torch.einsum("bin,bhpn->bihp", cs, state) * (-elapsed).exp()[..., None]
            chunks.append((torch.einsum("bijh,bjhp->bihp", scores, xs) + carried).to(x.dtype))
            written = (xs * (decay[:, -1] * step)[..., None]).to(x.dtype)
            kept = state * (-elapsed[:, -1, :, None, None]).exp()
            state = (kept + torch.einsum("bjhp,bjn->bhpn", written, bs)).to(x.dtype)
        return torch.cat(chunks, dim=1)


def get_inputs(batch=4, length=2048, heads=24, dtype=torch.bfloat16):
    return [
        torch.randn(batch, length, heads, 64, dtype=dtype),
        torch.randn(batch, length, heads),
        torch.randn(batch, length, 128, dtype=dtype),
        torch.randn(batch, length, 128, dtype=dtype),
    ]


def get_init_inputs():
    return []


def get_shapes(device):
    return [{"batch": 1, "length": 512, "heads": 2} if device == "cpu" else {}]
