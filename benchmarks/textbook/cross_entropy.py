"""The mean cross-entropy, with an online log-sum-exp for each row."""

import torch
import triton
import triton.language as tl
from torch import nn

DTYPE = torch.float16


class Model(nn.Module):
    def forward(self, logits, labels):
        return nn.functional.cross_entropy(logits, labels)


@triton.jit
def cross_entropy(logits_ptr, labels_ptr, losses_ptr, classes, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    logits_ptr += row * classes
    peak = float("-inf")
    total = 0.0
    for start in range(0, classes, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(logits_ptr + cols, mask=cols < classes, other=float("-inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(x, axis=0))
        base = tl.where(new_peak == float("-inf"), 0.0, new_peak)  # all so far may be masked
        total = total * tl.exp(peak - base) + tl.sum(tl.exp(x - base), axis=0)
        peak = new_peak
    label = tl.load(labels_ptr + row)
    chosen = tl.load(logits_ptr + label, mask=label != -100).to(tl.float32)
    tl.store(losses_ptr + row, tl.where(label != -100, peak - chosen + tl.log(total), 0))


class ModelNew(nn.Module):
    def forward(self, logits, labels):
        rows, classes = logits.shape
        losses = torch.empty(rows, dtype=torch.float32, device=logits.device)
        cross_entropy[(rows,)](logits, labels, losses, classes, 4096)
        return (losses.sum() / (labels != -100).sum()).to(logits.dtype)


def get_inputs():
    return [torch.randn(4096, 32000), torch.randint(32000, [4096])]


def get_init_inputs():
    return []


def get_shapes(device):
    return [{"dtype": DTYPE}]
