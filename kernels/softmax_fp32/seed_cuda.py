"""One block for each row, and three passes over it: the maximum, the sum, the result."""

import torch
from torch import nn

from evolve import native

THREADS = 1024  # tune: 256, 512, 1024

SOURCE = """
__device__ float block_max(float value) {
    __shared__ float partial[THREADS];
    __syncthreads();
    partial[threadIdx.x] = value;
    for (int step = THREADS / 2; step > 0; step /= 2) {
        __syncthreads();
        if (threadIdx.x < step)
            partial[threadIdx.x] = fmaxf(partial[threadIdx.x], partial[threadIdx.x + step]);
    }
    __syncthreads();
    return partial[0];
}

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

extern "C" __global__ void softmax(const float* x, float* out, int cols) {
    x += (size_t)blockIdx.x * cols;
    out += (size_t)blockIdx.x * cols;
    float peak = x[0], total = 0;
    for (int i = threadIdx.x; i < cols; i += THREADS) peak = fmaxf(peak, x[i]);
    peak = block_max(peak);
    for (int i = threadIdx.x; i < cols; i += THREADS) total += expf(x[i] - peak);
    total = block_sum(total);
    for (int i = threadIdx.x; i < cols; i += THREADS) out[i] = expf(x[i] - peak) / total;
}
"""
module = native.cuda(SOURCE, THREADS=THREADS)


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        rows, cols = x.shape
        module.softmax[rows, THREADS](x, out, cols)
        return out
