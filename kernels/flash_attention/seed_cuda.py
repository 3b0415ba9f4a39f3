"""One warp for each query, with an online softmax over the keys. A head has at most 128 features."""

import torch
from torch import nn

from evolve import native

WARPS = 4  # tune: 2, 4, 8, 16

SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>

constexpr int PARTS = 128 / 32;  // the features of one lane

extern "C" __global__ void attention(const T* q, const T* k, const T* v, T* out, int length, int dim) {
    int row = blockIdx.x * WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (row >= length) return;
    size_t head = (size_t)blockIdx.y * length * dim + lane;
    float query[PARTS] = {}, mixed[PARTS] = {}, peak = -3e38f, total = 0;
    for (int p = 0; p < PARTS; p++)
        if (32 * p + lane < dim) query[p] = q[head + row * dim + 32 * p];
    for (int col = 0; col <= row; col++) {
        float score = 0;
        for (int p = 0; p < PARTS; p++)
            if (32 * p + lane < dim) score += query[p] * float(k[head + col * dim + 32 * p]);
        for (int step = 16; step > 0; step /= 2) score += __shfl_xor_sync(~0u, score, step);
        score *= rsqrtf(dim);
        float new_peak = fmaxf(peak, score), weight = expf(score - new_peak), shrink = expf(peak - new_peak);
        total = total * shrink + weight;
        peak = new_peak;
        for (int p = 0; p < PARTS; p++)
            if (32 * p + lane < dim)
                mixed[p] = mixed[p] * shrink + weight * float(v[head + col * dim + 32 * p]);
    }
    for (int p = 0; p < PARTS; p++)
        if (32 * p + lane < dim) out[head + row * dim + 32 * p] = T(mixed[p] / total);
}
"""
TYPES = {torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}
MODULES = {dtype: native.cuda(SOURCE, T=name, WARPS=WARPS) for dtype, name in TYPES.items()}


class ModelNew(nn.Module):
    def forward(self, q, k, v):
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        batch, heads, length, dim = q.shape
        out = torch.empty_like(q)
        grid = (-(-length // WARPS), batch * heads)
        MODULES[q.dtype].attention[grid, 32 * WARPS](q, k, v, out, length, dim)
        return out
