"""One block for each row."""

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

extern "C" __global__ void row_sums(const T* x, T* out, int cols) {
    x += (size_t)blockIdx.x * cols;
    float sum = 0;
    for (int i = threadIdx.x; i < cols; i += THREADS) sum += float(x[i]);
    sum = block_sum(sum);
    if (threadIdx.x == 0) out[blockIdx.x] = T(sum);
}
"""
TYPES = {torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}
MODULES = {dtype: native.cuda(SOURCE, T=name, THREADS=THREADS) for dtype, name in TYPES.items()}


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        rows, cols = x.shape
        out = torch.empty(rows, dtype=x.dtype, device=x.device)
        MODULES[x.dtype].row_sums[rows, THREADS](x, out, cols)
        return out
