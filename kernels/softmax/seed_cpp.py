"""Three passes over each row: the maximum, the exponentials and their sum, the division."""

import torch
from torch import nn

from evolve import native

PARALLEL = 0  # tune: 0, 1
ROWS_PER_TASK = 1  # tune: 1, 8, 32
LANES = 1  # tune: 1, 4, 8, 16, 32

SOURCE = r"""
#include <cmath>

extern "C" void softmax(const float* x, float* out, long rows, long cols) {
#pragma omp parallel for schedule(dynamic, ROWS_PER_TASK) if (PARALLEL)
    for (long row = 0; row < rows; ++row) {
        const float* in = x + row * cols;
        float* result = out + row * cols;

        // Each lane keeps a maximum and a sum of its own, so lanes need not wait for each other.
        float peaks[LANES];
        double totals[LANES];
        for (int lane = 0; lane < LANES; ++lane) peaks[lane] = -INFINITY, totals[lane] = 0;
        const long whole = cols - cols % LANES;

        for (long col = 0; col < whole; col += LANES)
#pragma omp simd
            for (int lane = 0; lane < LANES; ++lane)
                peaks[lane] = in[col + lane] > peaks[lane] ? in[col + lane] : peaks[lane];
        float peak = -INFINITY;
        for (int lane = 0; lane < LANES; ++lane) peak = std::fmax(peak, peaks[lane]);
        for (long col = whole; col < cols; ++col) peak = std::fmax(peak, in[col]);

        for (long col = 0; col < cols; ++col) result[col] = std::exp(in[col] - peak);

        for (long col = 0; col < whole; col += LANES)
#pragma omp simd
            for (int lane = 0; lane < LANES; ++lane) totals[lane] += result[col + lane];
        double total = 0;
        for (int lane = 0; lane < LANES; ++lane) total += totals[lane];
        for (long col = whole; col < cols; ++col) total += result[col];

        for (long col = 0; col < cols; ++col) result[col] /= float(total);
    }
}
"""
library = native.cpp(SOURCE, PARALLEL=PARALLEL, ROWS_PER_TASK=ROWS_PER_TASK, LANES=LANES)


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        library.softmax(x, out, *x.shape)
        return out
