"""Full-depth tiles claimed one at a time; the first tile of a panel packs it."""

import torch
from torch import nn

from evolve import native

SHAPE = 0  # tune: 0, 1
AHEAD = 8  # tune: 0, 4, 8, 16
HINT = 2  # tune: 2, 3

SOURCE = r"""
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <omp.h>
#if defined(__AVX512F__)
#include <immintrin.h>
constexpr int W = 16, MR = SHAPE == 0 ? 6 : 8, NV = 24 / MR;
#elif defined(__AVX__)
#include <immintrin.h>
constexpr int W = 8, MR = SHAPE == 0 ? 6 : 4, NV = 12 / MR;
#elif defined(__aarch64__)
constexpr int W = 4, MR = SHAPE == 0 ? 4 : 6, NV = SHAPE == 0 ? 4 : 3;
#else
constexpr int W = 4, MR = 4, NV = 2;
#endif
constexpr int NR = W * NV;
typedef float V __attribute__((vector_size(W * 4)));
typedef float U __attribute__((vector_size(W * 4), aligned(4)));
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define EACH UNROLL for (int i = 0; i < MR; ++i) UNROLL for (int j = 0; j < NV; ++j)
INLINE V madd(float a, V b, V c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(_mm512_set1_ps(a), b, c);
#elif defined(__AVX__) && defined(__FMA__)
    return _mm256_fmadd_ps(_mm256_set1_ps(a), b, c);
#else
    return c + a * b;
#endif
}
INLINE void fetch(const float* p) { __builtin_prefetch(p, 0, 2); }
INLINE void fetch_row(const float* p) {
    UNROLL for (int j = 0; j < NR; j += 16) fetch(p + j);
    fetch(p + NR - 1);
}

// With PACK, a row of B comes from its source and is left in the panel for the tiles that follow.
template <bool PACK>
INLINE void step(V (&t)[MR][NV], const float* a, long k, float* b, const float*& src, long n) {
    V x[NV];
    if (PACK) {
        fetch_row(src + 16 * n);
        UNROLL for (int j = 0; j < NV; ++j) x[j] = *(const U*)(src + j * W);
        UNROLL for (int j = 0; j < NV; ++j) *(V*)(b + j * W) = x[j];
        src += n;
    } else {
        UNROLL for (int j = 0; j < NV; ++j) x[j] = *(const V*)(b + j * W);
    }
    if (AHEAD) { UNROLL for (int j = 0; j < NR; j += 16) __builtin_prefetch(b + AHEAD * NR + j, 0, 3); }
    UNROLL for (int i = 0; i < MR; ++i) {
        const float s = a[i * k];
        UNROLL for (int j = 0; j < NV; ++j) t[i][j] = madd(s, x[j], t[i][j]);
    }
}

// MR phases. Each prefetches a row of the next strip of A, a row of C, and a row of the next panel of B.
template <bool PACK>
static __attribute__((noinline)) void tile(const float* a, long k, float* b, const float* src, float* c, long n, long depth,
                                           bool add, const float* next_a, const float* pb, int pb_rows) {
    V t[MR][NV];
    EACH t[i][j] = V{};
    const float* end = a + depth;
    const unsigned pairs = (unsigned)depth / (2 * MR);
    if (pairs) {
        const long hop = ((unsigned)depth + pairs - 1) / pairs;
#pragma GCC unroll 1
        for (int r = 0; r < MR; ++r) {
            UNROLL for (int j = 0; j < NR; j += 16) __builtin_prefetch(c + r * n + j, 1, 3);
            if (r < pb_rows) fetch_row(pb + r * n);
            const float *stop = a + 2 * pairs, *pa = next_a + r * k;
            fetch(pa + depth - 1);
#pragma GCC unroll 1
            do {
                __builtin_prefetch(pa, 0, HINT);
                step<PACK>(t, a, k, b, src, n);
                step<PACK>(t, a + 1, k, b + NR, src, n);
                a += 2, b += 2 * NR, pa += hop;
            } while (a != stop);
        }
    }
#pragma GCC unroll 1
    for (; a != end; ++a, b += NR) step<PACK>(t, a, k, b, src, n);
    if (add) { EACH t[i][j] += *(const U*)(c + i * n + j * W); }
    EACH *(U*)(c + i * n + j * W) = t[i][j];
}

static __attribute__((noinline, cold)) void edge(const float* a, long k, const float* b, float* c, long n, long depth, bool add,
                                                 long rows, long cols) {
    for (long i = 0; i < rows; ++i) {
        float s[NR] = {};
        for (long p = 0; p < depth; ++p)
#pragma omp simd
            for (long j = 0; j < cols; ++j) s[j] += a[i * k + p] * b[p * n + j];
        for (long j = 0; j < cols; ++j) c[i * n + j] = add ? c[i * n + j] + s[j] : s[j];
    }
}

struct alignas(128) Queue { std::atomic<long> next; long end; };
constexpr long KC = 512;

extern "C" void matmul(const float* a, const float* b, float* c, long m, long k, long n) {
    const long strips = (m + MR - 1) / MR, total = strips * ((n + NR - 1) / NR);
    const int threads = std::min(128, omp_get_max_threads());
    Queue queues[128];
    for (long k0 = 0; k0 < k; k0 += KC) {
        const long depth = std::min(KC, k - k0);
        for (int t = 0; t < threads; ++t) {
            queues[t].next.store(total * t / threads, std::memory_order_relaxed);
            queues[t].end = total * (t + 1) / threads;
        }
#pragma omp parallel num_threads(threads)
        {
            alignas(64) float pack[KC * NR];
            const int me = omp_get_thread_num(), team = omp_get_num_threads();
            long held = -1;
            for (int v = 0; v < (team < threads ? threads : std::min(threads, 4)); ++v) {
                const int owner = (me + v) % threads;
                Queue& q = queues[owner];
                const long end = q.end;
                if (v && owner < team && end - q.next.load(std::memory_order_relaxed) < 5) continue;
                for (long t = q.next.fetch_add(1, std::memory_order_relaxed), u; t < end; t = u) {
                    u = q.next.fetch_add(1, std::memory_order_relaxed);
                    const long panel = t / strips, col = panel * NR, row = t % strips * MR, cols = std::min<long>(NR, n - col);
                    const float *x = a + row * k + k0, *src = b + k0 * n + col, *next = a + u % strips * MR * k + k0;
                    float* y = c + row * n + col;
                    const int more = row < depth && (panel + 1) * strips < end ? MR : 0;
                    if (row + MR > m || cols < NR) edge(x, k, src, y, n, depth, k0, std::min<long>(MR, m - row), cols);
                    else if (held != col) held = col, tile<true>(x, k, pack, src, y, n, depth, k0, next, src + row * n + NR, more);
                    else tile<false>(x, k, pack, src, y, n, depth, k0, next, src + row * n + NR, more);
                }
            }
        }
    }
}
"""
library = native.cpp(SOURCE, SHAPE=SHAPE, HINT=HINT, AHEAD=AHEAD)


class ModelNew(nn.Module):
    def forward(self, a, b):
        # The problem's inputs are contiguous.
        m, k = a.shape
        n = b.shape[1]
        out = torch.empty_like(a) if k == n else a.new_empty((m, n))
        library.matmul(a, b, out, m, k, n)
        return out
