# optional seed
"""Three tiled matrix products through the WMMA interface, and one more kernel for the gating."""

import torch
from torch import nn

from evolve import native

TILE = 64  # tune: 32, 64
DEPTH = 32  # tune: 16, 32, 64

SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>

using namespace nvcuda::wmma;

// Each warp has 16 rows of the tile. b has a row for each column of the result.
extern "C" __global__ void linear(const T* a, const T* b, T* out, int m, int k, int n) {
    __shared__ __align__(32) T a_tile[TILE][DEPTH], b_tile[TILE][DEPTH];
    __shared__ __align__(32) float result[TILE][TILE];
    int top = blockIdx.y * TILE, left = blockIdx.x * TILE, strip = threadIdx.x / 32 * 16;
    fragment<matrix_a, 16, 16, 16, T, row_major> a_part;
    fragment<matrix_b, 16, 16, 16, T, col_major> b_part;
    fragment<accumulator, 16, 16, 16, float> totals[TILE / 16];
    for (auto& total : totals) fill_fragment(total, 0.f);
    for (int start = 0; start < k; start += DEPTH) {
        for (int i = threadIdx.x; i < TILE * DEPTH; i += blockDim.x) {
            int r = top + i / DEPTH, c = left + i / DEPTH, inner = start + i % DEPTH;
            a_tile[i / DEPTH][i % DEPTH] = r < m && inner < k ? a[(size_t)r * k + inner] : T(0.f);
            b_tile[i / DEPTH][i % DEPTH] = c < n && inner < k ? b[(size_t)c * k + inner] : T(0.f);
        }
        __syncthreads();
        for (int step = 0; step < DEPTH; step += 16) {
            load_matrix_sync(a_part, &a_tile[strip][step], DEPTH);
            for (int j = 0; j < TILE / 16; j++) {
                load_matrix_sync(b_part, &b_tile[16 * j][step], DEPTH);
                mma_sync(totals[j], a_part, b_part, totals[j]);
            }
        }
        __syncthreads();
    }
    for (int j = 0; j < TILE / 16; j++)
        store_matrix_sync(&result[strip][16 * j], totals[j], TILE, mem_row_major);
    __syncthreads();
    for (int i = threadIdx.x; i < TILE * TILE; i += blockDim.x) {
        int r = top + i / TILE, c = left + i % TILE;
        if (r < m && c < n) out[(size_t)r * n + c] = T(result[i / TILE][i % TILE]);
    }
}

extern "C" __global__ void gating(T* gate, const T* up, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) gate[i] = T(float(gate[i]) / (1 + expf(-float(gate[i]))) * float(up[i]));
}
"""
TYPES = {torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}
MODULES = {dtype: native.cuda(SOURCE, T=name, TILE=TILE, DEPTH=DEPTH) for dtype, name in TYPES.items()}


def linear(x, weight):
    (m, k), n = x.shape, len(weight)
    out = torch.empty(m, n, dtype=x.dtype, device=x.device)
    MODULES[x.dtype].linear[(-(-n // TILE), -(-m // TILE)), 2 * TILE](x, weight, out, m, k, n)
    return out


class Kernel(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, x, gate_weight, up_weight, down_weight):
        x = x.contiguous()
        gate, up = linear(x, gate_weight), linear(x, up_weight)
        MODULES[x.dtype].gating[-(-gate.numel() // 256), 256](gate, up, gate.numel())
        return linear(gate, down_weight)


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = Kernel()

    def forward(self, x, gate_weight, up_weight, down_weight):
        return self.kernel.forward(x.reshape(-1, x.shape[-1]), gate_weight.contiguous(), up_weight.contiguous(), down_weight.contiguous()).view(*x.shape[:-1], -1)
