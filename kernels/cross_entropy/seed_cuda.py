"""One block for each row, and two passes over it: the maximum, the sum. PyTorch takes the mean."""

import torch
from torch import nn

from evolve import native

THREADS = 256  # tune: 64, 128, 256, 512, 1024
IGNORED = -100

SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>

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

extern "C" __global__ void row_losses(const T* logits, const long long* labels, float* losses, int classes) {
    long long label = labels[blockIdx.x];
    if (label == IGNORED) {
        losses[blockIdx.x] = 0;
        return;
    }
    logits += (size_t)blockIdx.x * classes;
    float peak = float(logits[0]), total = 0;
    for (int i = threadIdx.x; i < classes; i += THREADS) peak = fmaxf(peak, float(logits[i]));
    peak = block_max(peak);
    for (int i = threadIdx.x; i < classes; i += THREADS) total += expf(float(logits[i]) - peak);
    total = block_sum(total);
    if (threadIdx.x == 0) losses[blockIdx.x] = peak - float(logits[label]) + logf(total);
}
"""
TYPES = {torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}
MODULES = {
    dtype: native.cuda(SOURCE, T=name, THREADS=THREADS, IGNORED=IGNORED) for dtype, name in TYPES.items()
}


class ModelNew(nn.Module):
    def forward(self, logits, labels):
        logits, labels = logits.contiguous(), labels.contiguous()
        rows, classes = logits.shape
        losses = torch.empty(rows, dtype=torch.float32, device=logits.device)
        MODULES[logits.dtype].row_losses[rows, THREADS](logits, labels, losses, classes)
        return (losses.sum() / (labels != IGNORED).sum()).to(logits.dtype)
