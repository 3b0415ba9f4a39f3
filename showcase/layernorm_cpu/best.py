"""One loop writes a row while it gathers the next row's shifted moments."""

import torch
from torch import nn

from evolve import native

STREAM = 1  # tune: 0, 1
AHEAD = 1024  # tune: 0, 256, 512, 1024, 2048, 4096
LOCALITY = 2  # tune: 1, 2, 3

SOURCE = r"""
#include <cmath>
#include <cstdint>
#include <omp.h>
#if defined(__SSE2__)
#include <immintrin.h>
#endif
#if defined(__AVX512F__)
constexpr int W = 16;
#elif defined(__AVX__)
constexpr int W = 8;
#else
constexpr int W = 4;
#endif
typedef float V __attribute__((vector_size(W * 4)));
typedef float U __attribute__((vector_size(W * 4), aligned(4), may_alias));
#define INLINE static inline __attribute__((always_inline))
constexpr int STEP = 4 * W;

INLINE V load(const float* p) { return *(const U*)p; }
template <bool NT> INLINE void store(float* p, V v) {
#if defined(__AVX512F__)
    if (NT) return _mm512_stream_ps(p, (__m512)v);
#elif defined(__AVX__)
    if (NT) return _mm256_stream_ps(p, (__m256)v);
#elif defined(__SSE2__)
    if (NT) return _mm_stream_ps(p, (__m128)v);
#endif
    *(U*)p = v;
}
INLINE float total(V v) {
    typedef float Q __attribute__((vector_size(16)));
    Q parts[W / 4];
    __builtin_memcpy(parts, &v, sizeof v);
    Q t = parts[0];
    for (int i = 1; i < W / 4; ++i) t += parts[i];
    return (t[0] + t[2]) + (t[1] + t[3]);
}

// A row's mean is shift + rest.
struct Stats { float shift, rest, scale; };

static __attribute__((noinline)) Stats careful(const float* x, long n) {
    double s = 0, q = 0;
#pragma omp simd reduction(+ : s)
    for (long i = 0; i < n; ++i) s += x[i];
    const double mean = s / n;
#pragma omp simd reduction(+ : q)
    for (long i = 0; i < n; ++i) q += (x[i] - mean) * (x[i] - mean);
    const float shift = mean;
    return {shift, float(mean - shift), float(1 / std::sqrt(q / n + 1e-5))};
}

// Writes the row `in`, whose statistics are `now`, and returns those of `next`.
template <bool READ, bool WRITE, bool NT>
INLINE Stats pass(const float* in, const float* next, const float* w, const float* b, float* out,
                  long n, Stats now) {
    float shift = 0;
    if (READ && n >= STEP)
        shift = total((load(next) + load(next + W)) + (load(next + 2 * W) + load(next + 3 * W))) / STEP;
    V s[4] = {}, q[4] = {};
    const float offset = -now.rest * now.scale;
    long i = 0;
    for (; i + STEP <= n; i += STEP) {
#pragma GCC unroll 4
        for (int k = 0; k < 4; ++k) {
            const long j = i + k * W;
            if (READ) {
                if (AHEAD && k * W % 16 == 0) __builtin_prefetch(next + j + AHEAD, 0, LOCALITY);
                const V d = load(next + j) - shift;
                s[k] += d;
                q[k] += d * d;
            }
        }
        if (WRITE) {
            V y[4];
#pragma GCC unroll 4
            for (int k = 0; k < 4; ++k) {
                const long j = i + k * W;
                y[k] = ((load(in + j) - now.shift) * now.scale + offset) * load(w + j) + load(b + j);
            }
#pragma GCC unroll 4
            for (int k = 0; k < 4; ++k) store<NT>(out + i + k * W, y[k]);
        }
    }
    double sum = total((s[0] + s[1]) + (s[2] + s[3])), squares = total((q[0] + q[1]) + (q[2] + q[3]));
    for (; i < n; ++i) {
        if (READ) { const double d = next[i] - shift; sum += d; squares += d * d; }
        if (WRITE) out[i] = ((in[i] - now.shift) * now.scale + offset) * w[i] + b[i];
    }
    if (!READ) return now;
    const double inverse = 1.0 / n, rest = sum * inverse, variance = squares * inverse - rest * rest;
    if (!(rest * rest <= 0.5 * variance && variance < 1e37)) return careful(next, n);
    // Move the shift onto the mean, so that small outputs stay accurate.
    const double mean = shift + rest;
    const float centre = mean;
    if (mean * mean * 1e4 < rest * rest && variance > 0 && std::fabs(next[0] - mean) < 1e-3 * std::fabs(rest))
        return careful(next, n);
    return {centre, float(mean - centre), float(1 / std::sqrt(variance + 1e-5))};
}

template <bool NT>
static void band(const float* x, const float* w, const float* b, float* out, long rows, long n) {
    if (rows <= 0) return;
    Stats now = pass<true, false, NT>(x, x, w, b, out, n, Stats{});
    for (long r = 1; r < rows; ++r, x += n, out += n) now = pass<true, true, NT>(x, x + n, w, b, out, n, now);
    pass<false, true, NT>(x, x, w, b, out, n, now);
#if defined(__SSE2__)
    if (NT) _mm_sfence();
#endif
}

extern "C" void layernorm(const float* x, const float* w, const float* b, float* out, long rows, long cols) {
    const bool stream = STREAM && cols % W == 0 && (uintptr_t)out % sizeof(V) == 0;
#pragma omp parallel
    {
        const long t = omp_get_thread_num(), threads = omp_get_num_threads();
        const long first = rows * t / threads, count = rows * (t + 1) / threads - first;
        if (stream) band<true>(x + first * cols, w, b, out + first * cols, count, cols);
        else band<false>(x + first * cols, w, b, out + first * cols, count, cols);
    }
}
"""
library = native.cpp(SOURCE, STREAM=STREAM, AHEAD=AHEAD, LOCALITY=LOCALITY)
layernorm = library.layernorm


class ModelNew(nn.Module):
    def __init__(self, cols):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(cols))
        self.bias = nn.Parameter(torch.zeros(cols))

    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        parameters = self._parameters
        layernorm(x, parameters["weight"], parameters["bias"], out, *x.shape)
        return out
