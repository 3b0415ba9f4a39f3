"""One pipelined loop: the maximum of row r+1, the exponentials of row r, the output of row r-1."""

import torch
from torch import nn

from evolve import native

STREAM = 1  # tune: 0, 1
AHEAD = 2048  # tune: 256, 512, 1024, 2048, 4096
LOCALITY = 2  # tune: 2, 3

SOURCE = r"""
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>
#include <omp.h>
#if defined(__AVX__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__AVX512F__)
constexpr int W = 16;
#elif defined(__AVX__)
constexpr int W = 8;
#else
constexpr int W = 4;
#endif
typedef float V __attribute__((vector_size(W * 4)));
typedef uint32_t U __attribute__((vector_size(W * 4)));
#define INLINE static inline __attribute__((always_inline))

INLINE V splat(float a) { return a - V{}; }
INLINE V load(const float* p) { V v; memcpy(&v, p, sizeof v); return v; }
INLINE void store(float* p, V v) { memcpy(p, &v, sizeof v); }
// A NaN in b survives.
INLINE V vmax(V a, V b) {
#if defined(__AVX512F__)
    return _mm512_max_ps(a, b);
#elif defined(__AVX__)
    return _mm256_max_ps(a, b);
#elif defined(__aarch64__)
    return (V)vmaxq_f32((float32x4_t)a, (float32x4_t)b);
#else
    U m = (U)(a > b);
    return (V)((m & (U)a) | (~m & (U)b));
#endif
}
INLINE void stream(float* p, V v) {
#if defined(__AVX512F__)
    _mm512_stream_ps(p, v);
#elif defined(__AVX__)
    _mm256_stream_ps(p, v);
#else
    store(p, v);
#endif
}
INLINE void fence() {
#if defined(__AVX__)
    _mm_sfence();
#endif
}
INLINE float hmax(V v) {
#if defined(__AVX512F__)
    return _mm512_reduce_max_ps(v);
#else
    float m = v[0];
    for (int i = 1; i < W; ++i) m = v[i] > m ? v[i] : m;
    return m;
#endif
}
INLINE float hsum(V v) {
#if defined(__AVX512F__)
    return _mm512_reduce_add_ps(v);
#else
    float s = v[0];
    for (int i = 1; i < W; ++i) s += v[i];
    return s;
#endif
}
// exp(d) for d <= 0: exactly 0 from -88 down, and NaN for NaN.
INLINE V vexp(V d) {
    d = vmax(splat(-88.f), d);
    V t = d * 1.44269504f + 12583039.f;
    V n = t - 12583039.f;
    V r = d - n * 0.693147182f;
    V p = r * 0x1.0F9F9Cp-7f + 0x1.573A1Ap-5f;
    p = p * r + 0x1.555A80p-3f;
    p = p * r + 0x1.FFFDC6p-2f;
    p = p * r + 0x1.FFFFF6p-1f;
    p = p * r + 1.f;
    return p * (V)((U)t << 23);
}
INLINE float* scratch(long n) {
    static thread_local std::vector<float> memory;
    if ((long)memory.size() < n + 32) memory.resize(n + 32);
    return (float*)(((uintptr_t)memory.data() + 63) & ~(uintptr_t)63);
}
INLINE float row_max(const float* in, long cols) {
    V m[4];
    for (int k = 0; k < 4; ++k) m[k] = splat(-INFINITY);
    long c = 0;
    for (; c + 4 * W <= cols; c += 4 * W)
        for (int k = 0; k < 4; ++k) m[k] = vmax(m[k], load(in + c + k * W));
    float peak = hmax(vmax(vmax(m[0], m[1]), vmax(m[2], m[3])));
    for (; c < cols; ++c) peak = in[c] > peak ? in[c] : peak;
    return peak;
}

template <bool NT> INLINE void put(float* p, V v) { if (NT) stream(p, v); else store(p, v); }

template <bool NT, bool WRITE>
INLINE void step(const float* in, const float* next, float* o, float* e, long cols, float& peak_io, float& inv_io) {
    const long whole = cols - cols % (4 * W);
    const float peak = peak_io, inv = inv_io;
    V s[2] = {}, m[2] = {splat(-INFINITY), splat(-INFINITY)};
    for (long c = 0; c < whole; c += 4 * W) {
#pragma GCC unroll 4
        for (int k = 0; k < 4; ++k) {
            const long i = c + k * W;
            if (k * W % 16 == 0) {
                __builtin_prefetch(next + i + AHEAD, 0, LOCALITY);
                if (!NT && WRITE) __builtin_prefetch(o + i + 512, 1, 3);
            }
            m[k & 1] = vmax(m[k & 1], load(next + i));
            if (WRITE) put<NT>(o + i, load(e + i) * inv);
            V v = vexp(load(in + i) - peak);
            s[k & 1] += v;
            store(e + i, v);
        }
    }
    float total = hsum(s[0] + s[1]), top = hmax(vmax(m[0], m[1]));
    for (long c = whole; c < cols; ++c) {
        top = next[c] > top ? next[c] : top;
        if (WRITE) o[c] = e[c] * inv;
        total += e[c] = std::exp(in[c] - peak);
    }
    peak_io = top;
    inv_io = 1.f / total;
}

template <bool NT> static void run(const float* x, float* out, long rows, long cols) {
    float* e = scratch(cols);
    float peak = row_max(x, cols), inv = 0;
    step<NT, false>(x, rows > 1 ? x + cols : x, out, e, cols, peak, inv);
    for (long r = 1; r < rows; ++r) {
        const float* in = x + r * cols;
        step<NT, true>(in, r + 1 < rows ? in + cols : in, out + (r - 1) * cols, e, cols, peak, inv);
    }
    float* o = out + (rows - 1) * cols;
    long c = 0;
    for (; c + W <= cols; c += W) put<NT>(o + c, load(e + c) * inv);
    for (; c < cols; ++c) o[c] = e[c] * inv;
    if (NT) fence();
}

extern "C" void softmax(const float* x, float* out, long rows, long cols) {
    const bool nt = STREAM && cols % W == 0 && (uintptr_t)out % sizeof(V) == 0;
#pragma omp parallel
    {
        const long t = omp_get_thread_num(), n = omp_get_num_threads();
        const long a = rows * t / n, b = rows * (t + 1) / n;
        if (a < b) {
            if (nt) run<true>(x + a * cols, out + a * cols, b - a, cols);
            else run<false>(x + a * cols, out + a * cols, b - a, cols);
        }
    }
}
"""
library = native.cpp(SOURCE, STREAM=STREAM, AHEAD=AHEAD, LOCALITY=LOCALITY)


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        library.softmax(x, out, *x.shape)
        return out
