# optional seed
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
    float scale = rsqrtf(block_sum(squares) / cols + 1e-05f);
    for (int i = threadIdx.x; i < cols; i += THREADS) out[i] = T(float(x[i]) * scale * float(weight[i]));
}
"""
TYPES = {torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}
MODULES = {dtype: native.cuda(SOURCE, T=name, THREADS=THREADS) for dtype, name in TYPES.items()}


class Kernel(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, x, weight):
        x = x.contiguous()
        out = torch.empty_like(x)
        rows, cols = x.shape
        MODULES[x.dtype].rmsnorm[rows, THREADS](x, weight, out, cols)
        return out


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = Kernel()

    def forward(self, x, weight):
        return self.kernel.forward(x.reshape(-1, x.shape[-1]), weight.to(x.dtype).contiguous().view(-1)).view(x.shape)
