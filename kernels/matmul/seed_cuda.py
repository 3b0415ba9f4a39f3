"""One block for each tile of the result, with operands staged in shared memory for the WMMA interface."""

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

// Each warp has 16 rows of the tile.
extern "C" __global__ void matmul(const T* a, const T* b, T* out, int m, int k, int n) {
    __shared__ __align__(32) T a_tile[TILE][DEPTH], b_tile[DEPTH][TILE];
    __shared__ __align__(32) float result[TILE][TILE];
    int top = blockIdx.y * TILE, left = blockIdx.x * TILE, strip = threadIdx.x / 32 * 16;
    fragment<matrix_a, 16, 16, 16, T, row_major> a_part;
    fragment<matrix_b, 16, 16, 16, T, row_major> b_part;
    fragment<accumulator, 16, 16, 16, float> totals[TILE / 16];
    for (auto& total : totals) fill_fragment(total, 0.f);
    for (int start = 0; start < k; start += DEPTH) {
        for (int i = threadIdx.x; i < TILE * DEPTH; i += blockDim.x) {
            int r = top + i / DEPTH, c = start + i % DEPTH;
            a_tile[i / DEPTH][i % DEPTH] = r < m && c < k ? a[(size_t)r * k + c] : T(0.f);
            r = start + i / TILE, c = left + i % TILE;
            b_tile[i / TILE][i % TILE] = r < k && c < n ? b[(size_t)r * n + c] : T(0.f);
        }
        __syncthreads();
        for (int step = 0; step < DEPTH; step += 16) {
            load_matrix_sync(a_part, &a_tile[strip][step], DEPTH);
            for (int j = 0; j < TILE / 16; j++) {
                load_matrix_sync(b_part, &b_tile[step][16 * j], TILE);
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
"""
TYPES = {torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}
MODULES = {dtype: native.cuda(SOURCE, T=name, TILE=TILE, DEPTH=DEPTH) for dtype, name in TYPES.items()}


class ModelNew(nn.Module):
    def forward(self, a, b):
        a, b = a.contiguous(), b.contiguous()
        (m, k), n = a.shape, b.shape[1]
        out = torch.empty(m, n, dtype=a.dtype, device=a.device)
        MODULES[a.dtype].matmul[(-(-n // TILE), -(-m // TILE)), 2 * TILE](a, b, out, m, k, n)
        return out
