"""Three passes over each row: the mean, the variance, the result."""

import torch
from torch import nn

from evolve import native

PARALLEL = 0  # tune: 0, 1
ROWS_PER_TASK = 1  # tune: 1, 8, 32
LANES = 1  # tune: 1, 4, 8, 16, 32

SOURCE = r"""
#include <cmath>

// Each lane keeps a sum of its own, so lanes need not wait for each other.
template <class Term>
static double sum(long count, Term term) {
    double sums[LANES] = {}, total = 0;
    const long whole = count - count % LANES;
    for (long i = 0; i < whole; i += LANES)
#pragma omp simd
        for (int lane = 0; lane < LANES; ++lane) sums[lane] += term(i + lane);
    for (int lane = 0; lane < LANES; ++lane) total += sums[lane];
    for (long i = whole; i < count; ++i) total += term(i);
    return total;
}

extern "C" void layernorm(const float* x, const float* weight, const float* bias, float* out,
                          long rows, long cols) {
#pragma omp parallel for schedule(dynamic, ROWS_PER_TASK) if (PARALLEL)
    for (long row = 0; row < rows; ++row) {
        const float* in = x + row * cols;
        const float mean = sum(cols, [=](long i) { return in[i]; }) / cols;
        const float variance = sum(cols, [=](long i) { return (in[i] - mean) * (in[i] - mean); }) / cols;
        const float scale = 1 / std::sqrt(variance + 1e-5f);
        for (long col = 0; col < cols; ++col)
            out[row * cols + col] = (in[col] - mean) * scale * weight[col] + bias[col];
    }
}
"""
library = native.cpp(SOURCE, PARALLEL=PARALLEL, ROWS_PER_TASK=ROWS_PER_TASK, LANES=LANES)


class ModelNew(nn.Module):
    def __init__(self, cols):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(cols))
        self.bias = nn.Parameter(torch.zeros(cols))

    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        library.layernorm(x, self.weight, self.bias, out, *x.shape)
        return out
