"""One block for each tile of the result, staged through shared memory; a thread has 4 × 4 results."""

import torch
from torch import nn

from evolve import native

TILE = 64  # tune: 32, 64, 128
DEPTH = 16  # tune: 8, 16, 32

SOURCE = """
extern "C" __global__ void __launch_bounds__(TILE * TILE / 16)
matmul(const float* a, const float* b, float* out, int m, int k, int n) {
    __shared__ float a_tile[TILE][DEPTH], b_tile[DEPTH][TILE];
    int top = blockIdx.y * TILE, left = blockIdx.x * TILE;
    int row = threadIdx.x / (TILE / 4) * 4, col = threadIdx.x % (TILE / 4) * 4;
    float totals[4][4] = {};
    for (int start = 0; start < k; start += DEPTH) {
        for (int i = threadIdx.x; i < TILE * DEPTH; i += blockDim.x) {
            int r = top + i / DEPTH, c = start + i % DEPTH;
            a_tile[i / DEPTH][i % DEPTH] = r < m && c < k ? a[(size_t)r * k + c] : 0;
            r = start + i / TILE, c = left + i % TILE;
            b_tile[i / TILE][i % TILE] = r < k && c < n ? b[(size_t)r * n + c] : 0;
        }
        __syncthreads();
        for (int step = 0; step < DEPTH; step++)
            for (int i = 0; i < 4; i++)
                for (int j = 0; j < 4; j++) totals[i][j] += a_tile[row + i][step] * b_tile[step][col + j];
        __syncthreads();
    }
    for (int i = 0; i < 4; i++)
        for (int j = 0; j < 4; j++) {
            int r = top + row + i, c = left + col + j;
            if (r < m && c < n) out[(size_t)r * n + c] = totals[i][j];
        }
}
"""
module = native.cuda(SOURCE, TILE=TILE, DEPTH=DEPTH)


class ModelNew(nn.Module):
    def forward(self, a, b):
        a, b = a.contiguous(), b.contiguous()
        (m, k), n = a.shape, b.shape[1]
        out = torch.empty(m, n, dtype=a.dtype, device=a.device)
        module.matmul[(-(-n // TILE), -(-m // TILE)), TILE * TILE // 16](a, b, out, m, k, n)
        return out
