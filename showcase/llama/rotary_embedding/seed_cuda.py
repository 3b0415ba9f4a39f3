# optional seed
"""One thread for each pair."""

import torch
from torch import nn

from evolve import native

THREADS = 256  # tune: 64, 128, 256, 512, 1024

SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>

extern "C" __global__ void rotary(const T* x, const T* cos, const T* sin, T* out, int pairs, int angles) {
    int pair = blockIdx.x * THREADS + threadIdx.x;
    if (pair >= pairs) return;
    float even = x[2 * pair], odd = x[2 * pair + 1], c = cos[pair % angles], s = sin[pair % angles];
    out[2 * pair] = T(even * c - odd * s);
    out[2 * pair + 1] = T(even * s + odd * c);
}
"""
TYPES = {torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}
MODULES = {dtype: native.cuda(SOURCE, T=name, THREADS=THREADS) for dtype, name in TYPES.items()}


class Kernel(nn.Module):
    def forward(self, x, cos, sin):
        x, cos, sin = x.contiguous(), cos.contiguous(), sin.contiguous()
        out = torch.empty_like(x)
        pairs = x.numel() // 2
        MODULES[x.dtype].rotary[-(-pairs // THREADS), THREADS](x, cos, sin, out, pairs, cos.numel())
        return out


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = Kernel()

    def forward(self, x, cos, sin):
        return self.kernel.forward(x, cos.to(x.dtype).reshape(-1, cos.shape[-1]), sin.to(x.dtype).reshape(-1, sin.shape[-1]))
