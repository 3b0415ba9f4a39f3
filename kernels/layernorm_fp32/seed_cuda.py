"""One block for each sample, and three passes over it: the mean, the variance, the result."""

import torch
from torch import nn

from evolve import native

THREADS = 1024  # tune: 256, 512, 1024

SOURCE = """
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

extern "C" __global__ void layernorm(
    const float* x, const float* weight, const float* bias, float* out, int cols
) {
    x += (size_t)blockIdx.x * cols;
    out += (size_t)blockIdx.x * cols;
    double sum = 0, squares = 0;  // a thread adds thousands of terms
    for (int i = threadIdx.x; i < cols; i += THREADS) sum += x[i];
    float mean = block_sum(sum) / cols;
    for (int i = threadIdx.x; i < cols; i += THREADS) squares += (x[i] - mean) * (x[i] - mean);
    float scale = rsqrtf(block_sum(squares) / cols + 1e-5f);
    for (int i = threadIdx.x; i < cols; i += THREADS)
        out[i] = (x[i] - mean) * scale * weight[i] + bias[i];
}
"""
module = native.cuda(SOURCE, THREADS=THREADS)


class ModelNew(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.norm = nn.LayerNorm(shape)

    def forward(self, x):
        x, weight, bias = x.contiguous(), self.norm.weight, self.norm.bias
        out = torch.empty_like(x)
        module.layernorm[len(x), THREADS](x, weight, bias, out, weight.numel())
        return out
