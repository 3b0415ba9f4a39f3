"""One program for each row, and two passes over it: the maximum, the sum. PyTorch takes the mean."""

import torch
import triton
import triton.language as tl
from torch import nn

BLOCK = 256  # tune: 128, 256, 512, 1024, 2048, 4096
WARPS = 4  # tune: 1, 2, 4, 8, 16
IGNORED = tl.constexpr(-100)


@triton.jit
def loss_kernel(logits_ptr, labels_ptr, losses_ptr, classes, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * classes
    lanes = tl.arange(0, BLOCK)

    peaks = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, classes, BLOCK):
        x = tl.load(logits_ptr + start + lanes, mask=start + lanes < classes, other=float("-inf"))
        peaks = tl.maximum(peaks, x.to(tl.float32))
    peak = tl.max(peaks, axis=0)

    totals = tl.zeros([BLOCK], tl.float32)
    for start in range(0, classes, BLOCK):
        x = tl.load(logits_ptr + start + lanes, mask=start + lanes < classes, other=float("-inf"))
        totals += tl.exp(x.to(tl.float32) - peak)

    label = tl.load(labels_ptr + row)
    chosen = tl.load(logits_ptr + label, mask=label != IGNORED).to(tl.float32)
    loss = peak - chosen + tl.log(tl.sum(totals, axis=0))
    tl.store(losses_ptr + row, tl.where(label != IGNORED, loss, 0))


class ModelNew(nn.Module):
    def forward(self, logits, labels):
        logits, labels = logits.contiguous(), labels.contiguous()
        rows, classes = logits.shape
        losses = torch.empty(rows, dtype=torch.float32, device=logits.device)
        loss_kernel[(rows,)](logits, labels, losses, classes, BLOCK=BLOCK, num_warps=WARPS)
        return (losses.sum() / (labels != IGNORED.value).sum()).to(logits.dtype)
