"""One block for each row, and three passes over it: the mean, the variance, the result."""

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

extern "C" __global__ void layernorm(const T* x, const T* weight, const T* bias, T* out, int cols) {
    x += (size_t)blockIdx.x * cols;
    out += (size_t)blockIdx.x * cols;
    float sum = 0, squares = 0;
    for (int i = threadIdx.x; i < cols; i += THREADS) sum += float(x[i]);
    float mean = block_sum(sum) / cols;
    for (int i = threadIdx.x; i < cols; i += THREADS) squares += (float(x[i]) - mean) * (float(x[i]) - mean);
    float scale = rsqrtf(block_sum(squares) / cols + 1e-5f);
    for (int i = threadIdx.x; i < cols; i += THREADS)
        out[i] = T((float(x[i]) - mean) * scale * float(weight[i]) + float(bias[i]));
}
"""
TYPES = {torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}
MODULES = {dtype: native.cuda(SOURCE, T=name, THREADS=THREADS) for dtype, name in TYPES.items()}


class ModelNew(nn.Module):
    def __init__(self, cols):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(cols))
        self.bias = nn.Parameter(torch.zeros(cols))

    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        rows, cols = x.shape
        MODULES[x.dtype].layernorm[rows, THREADS](x, self.weight, self.bias, out, cols)
        return out
