"""A direct convolution with a thread for each pixel and group of filters, then a kernel for the rest."""

import torch
from torch import nn

from evolve import native

THREADS = 128  # tune: 64, 128, 256
GROUP = 8  # tune: 4, 8, 16

SOURCE = """
constexpr int CHANNELS = 3, FILTERS = 96, SIDE = 224, OUT_SIDE = 55, SIZE = 11, STRIDE = 4, PADDING = 2;

extern "C" __global__ void conv(const float* x, const float* weight, const float* bias, float* out) {
    int pixel = blockIdx.x * THREADS + threadIdx.x, first = blockIdx.y * GROUP, image = blockIdx.z;
    if (pixel >= OUT_SIDE * OUT_SIDE) return;
    int top = pixel / OUT_SIDE * STRIDE - PADDING, left = pixel % OUT_SIDE * STRIDE - PADDING;
    float totals[GROUP] = {};
    for (int channel = 0; channel < CHANNELS; channel++)
        for (int i = 0; i < SIZE; i++)
            for (int j = 0; j < SIZE; j++) {
                int row = top + i, col = left + j;
                if (row < 0 || row >= SIDE || col < 0 || col >= SIDE) continue;
                float value = x[((image * CHANNELS + channel) * SIDE + row) * SIDE + col];
                for (int f = 0; f < GROUP; f++)
                    totals[f] += value * weight[(((first + f) * CHANNELS + channel) * SIZE + i) * SIZE + j];
            }
    for (int f = 0; f < GROUP; f++)
        out[(image * FILTERS + first + f) * OUT_SIDE * OUT_SIDE + pixel] = totals[f] + bias[first + f];
}

extern "C" __global__ void relu_pool(const float* x, float* out, int count) {
    constexpr int POOLED = (OUT_SIDE - 1) / 2;
    int index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= count) return;
    int plane = index / (POOLED * POOLED), row = index / POOLED % POOLED, col = index % POOLED;
    x += (plane * OUT_SIDE + 2 * row) * OUT_SIDE + 2 * col;
    float peak = 0;
    for (int tap = 0; tap < 9; tap++) {
        float value = x[tap / 3 * OUT_SIDE + tap % 3];
        if (value > peak || isnan(value)) peak = value;  // fmaxf would drop a NaN
    }
    out[index] = peak;
}
"""
module = native.cuda(SOURCE, THREADS=THREADS, GROUP=GROUP)


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 96, kernel_size=11, stride=4, padding=2)

    def forward(self, x):
        x = x.contiguous()
        out = torch.empty(len(x), 96, 55, 55, dtype=x.dtype, device=x.device)
        grid = (-(-55 * 55 // THREADS), 96 // GROUP, len(x))
        module.conv[grid, THREADS](x, self.conv.weight, self.conv.bias, out)
        pooled = torch.empty(len(x), 96, 27, 27, dtype=x.dtype, device=x.device)
        module.relu_pool[-(-pooled.numel() // THREADS), THREADS](out, pooled, pooled.numel())
        return pooled
