"""One block for each row, and two passes over it: the mean square, the result."""

import torch
from torch import nn

from evolve import native

THREADS = 256  # tune: 64, 128, 256, 512, 1024

SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>

__device__ float block_sum(float value) {
    __shared__ float partial[THREADS];
    __syncthreads();
    partial[threadIdx.x] = value;
    for (int step = THREADS / 2; step > 0; step /= 2) {
        __syncthreads();
        if (threadIdx.x < step) partial[threadIdx.x] += partial[threadIdx.x + step];
    }
    __syncthreads();
    return partial[0];
}

extern "C" __global__ void rmsnorm(const T* x, const T* weight, T* out, int cols) {
    x += (size_t)blockIdx.x * cols;
    out += (size_t)blockIdx.x * cols;
    float squares = 0;
    for (int i = threadIdx.x; i < cols; i += THREADS) squares += float(x[i]) * float(x[i]);
    float scale = rsqrtf(block_sum(squares) / cols + 1e-6f);
    for (int i = threadIdx.x; i < cols; i += THREADS) out[i] = T(float(x[i]) * scale * float(weight[i]));
}
"""
TYPES = {torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}
MODULES = {dtype: native.cuda(SOURCE, T=name, THREADS=THREADS) for dtype, name in TYPES.items()}


class ModelNew(nn.Module):
    def __init__(self, cols):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(cols))

    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        rows, cols = x.shape
        MODULES[x.dtype].rmsnorm[rows, THREADS](x, self.weight, out, cols)
        return out
