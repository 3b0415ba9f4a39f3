"""One task for each tile of the result, which it sums along k."""

import torch
from torch import nn

from evolve import native

PARALLEL = 0  # tune: 0, 1
TILE_M = 1  # tune: 1, 2, 4, 6, 8
TILE_N = 8  # tune: 8, 16, 32, 64

SOURCE = r"""
#include <algorithm>

static inline void tile(const float* a, const float* b, float* out, long k, long n, long rows, long cols) {
    float total[TILE_M][TILE_N] = {};
    for (long inner = 0; inner < k; ++inner)
        for (long i = 0; i < rows; ++i)
#pragma omp simd
            for (long j = 0; j < cols; ++j) total[i][j] += a[i * k + inner] * b[inner * n + j];
    for (long i = 0; i < rows; ++i)
        for (long j = 0; j < cols; ++j) out[i * n + j] = total[i][j];
}

extern "C" void matmul(const float* a, const float* b, float* out, long m, long k, long n) {
#pragma omp parallel for if (PARALLEL)
    for (long row = 0; row < m; row += TILE_M)
        for (long col = 0; col < n; col += TILE_N) {
            const long rows = std::min<long>(TILE_M, m - row), cols = std::min<long>(TILE_N, n - col);
            // With constant bounds the compiler can keep a whole tile in registers.
            if (rows == TILE_M && cols == TILE_N)
                tile(a + row * k, b + col, out + row * n + col, k, n, TILE_M, TILE_N);
            else
                tile(a + row * k, b + col, out + row * n + col, k, n, rows, cols);
        }
}
"""
library = native.cpp(SOURCE, PARALLEL=PARALLEL, TILE_M=TILE_M, TILE_N=TILE_N)


class ModelNew(nn.Module):
    def forward(self, a, b):
        a, b = a.contiguous(), b.contiguous()
        (m, k), n = a.shape, b.shape[1]
        out = torch.empty(m, n)
        library.matmul(a, b, out, m, k, n)
        return out
