"""Persistent, warp-specialized causal flash attention for fp16 and 64 features; one warp for each query otherwise."""

import torch
from cuda.bindings import driver as cu
from torch import nn

from evolve import native

RING_STAGES = 4  # tune: 3, 4, 5
PING_PONG = 1  # tune: 0, 1, 2
EARLY_WAIT = 1  # tune: 0, 1
Q_IN_REGS = 0  # tune: 0, 1
SCHEDULE = 2  # tune: 0, 1, 2, 3, 4, 5
WARPS = 4

# The order in which a block takes four query tiles, from the lowest digit up; 0 is its longest tile.
ORDERS = [0x3210, 0x3021, 0x3012, 0x0132, 0x0231, 0x0123]

SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>

constexpr int PARTS = 128 / 32;  // the features of one lane

extern "C" __global__ void attention(const T* q, const T* k, const T* v, T* out, int length, int dim) {
    int row = blockIdx.x * WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (row >= length) return;
    size_t head = (size_t)blockIdx.y * length * dim + lane;
    float query[PARTS] = {}, mixed[PARTS] = {}, peak = -3e38f, total = 0;
    for (int p = 0; p < PARTS; p++)
        if (32 * p + lane < dim) query[p] = q[head + row * dim + 32 * p];
    for (int col = 0; col <= row; col++) {
        float score = 0;
        for (int p = 0; p < PARTS; p++)
            if (32 * p + lane < dim) score += query[p] * float(k[head + col * dim + 32 * p]);
        for (int step = 16; step > 0; step /= 2) score += __shfl_xor_sync(~0u, score, step);
        score *= rsqrtf(dim);
        float new_peak = fmaxf(peak, score), weight = expf(score - new_peak), shrink = expf(peak - new_peak);
        total = total * shrink + weight;
        peak = new_peak;
        for (int p = 0; p < PARTS; p++)
            if (32 * p + lane < dim)
                mixed[p] = mixed[p] * shrink + weight * float(v[head + col * dim + 32 * p]);
    }
    for (int p = 0; p < PARTS; p++)
        if (32 * p + lane < dim) out[head + row * dim + 32 * p] = T(mixed[p] / total);
}
"""
TYPES = {torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}
MODULES = {dtype: native.cuda(SOURCE, T=name, WARPS=WARPS) for dtype, name in TYPES.items()}


def wgmma(name, n, from_registers, transpose):
    """The source of one m64 x n x k16 product."""
    count = n // 2
    accumulators = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    if from_registers:
        parameter = "const unsigned* a"
        first = "{" + ", ".join(f"%{count + i}" for i in range(4)) + "}"
        inputs = ", ".join(f'"r"(a[{i}])' for i in range(4))
        at, flags = count + 4, f"{transpose}"
    else:
        parameter, first, inputs = "u64 a", f"%{count}", '"l"(a)'
        at, flags = count + 1, f"0, {transpose}"
    return f"""
__device__ __forceinline__ void {name}(float (&d)[{count}], {parameter}, u64 b, int add) {{
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{at + 1}, 0; "
        "wgmma.mma_async.sync.aligned.m64n{n}k16.f32.f16.f16 {{{accumulators}}}, {first}, %{at}, p, 1, 1, {flags}; }}"
        : {outputs} : {inputs}, "l"(b), "r"(add));
}}
"""


FLASH_SOURCE = (
    """
#include <cuda.h>
#include <cuda_fp16.h>
typedef unsigned long long u64;
"""
    + wgmma("mma_qk", 128, Q_IN_REGS, 0)
    + wgmma("mma_pv", 64, 1, 1)
    + r"""
constexpr int TILE_BYTES = 128 * 128;
// Shared memory: three query tiles, the output tile, the ring of key and value tiles, the barriers.
constexpr int OUT_AT = 3 * TILE_BYTES;
constexpr int RING_AT = 4 * TILE_BYTES;
constexpr int FULL_AT = RING_AT + RING_STAGES * 2 * TILE_BYTES;
constexpr int EMPTY_AT = FULL_AT + 8 * RING_STAGES;
constexpr float SCALE = 0.125f * 1.4426950408889634f;

__device__ __forceinline__ void wg_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wg_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int N> __device__ __forceinline__ void wg_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(N) : "memory");
}
template <int N> __device__ __forceinline__ void pin(float (&x)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++) asm volatile("" : "+f"(x[i]) :: "memory");
}
template <int N> __device__ __forceinline__ void pin(unsigned (&x)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++) asm volatile("" : "+r"(x[i]) :: "memory");
}
__device__ __forceinline__ float ex2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}
__device__ __forceinline__ unsigned pack(float low, float high) {
    unsigned y;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(high), "f"(low));
    return y;
}
// The address is in units of 16 bytes.
__device__ __forceinline__ u64 describe(unsigned address, unsigned leading, unsigned step) {
    return ((u64)0x40000040u << 32) | (u64)(address + ((leading << 16) + step));
}
__device__ __forceinline__ unsigned bar_try(unsigned bar, unsigned parity) {
    unsigned done;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(done) : "r"(bar), "r"(parity) : "memory");
    return done;
}
__device__ __forceinline__ void bar_wait(unsigned bar, unsigned parity) {
    if (bar_try(bar, parity)) return;
#pragma unroll 1
    for (int i = 0; i < (1 << 22); i++)
        if (bar_try(bar, parity)) return;
    __trap();
}
__device__ __forceinline__ void bar_expect(unsigned bar, unsigned bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(bar), "r"(bytes) : "memory");
}
__device__ __forceinline__ void bar_release(unsigned bar, int lane) {
    asm volatile("{ .reg .pred p; setp.eq.s32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
        :: "r"(bar), "r"(lane) : "memory");
}
__device__ __forceinline__ void turn_wait(int group) {
    asm volatile("bar.sync %0, 256;" :: "r"(1 + group) : "memory");
}
__device__ __forceinline__ void turn_pass(int group) {
    asm volatile("bar.arrive %0, 256;" :: "r"(2 - group) : "memory");
}
__device__ __forceinline__ void tma(unsigned to, const CUtensorMap* map, int row, unsigned bar) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
        :: "r"(to), "l"((u64)map), "r"(bar), "r"(0), "r"(row) : "memory");
}
__device__ __forceinline__ void prefetch_map(const CUtensorMap* map) {
    asm volatile("prefetch.tensormap [%0];" :: "l"((u64)map) : "memory");
}
__device__ __forceinline__ void store_wait() {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    __syncwarp();
}

// The two blocks of a head take its query tiles in snake order, which balances them.
__device__ __forceinline__ int tile_of(int i, int rounds) {
    const int r = rounds == 4 ? (TILE_ORDER >> (4 * i)) & 3 : i;
    return 2 * (rounds - r) - 1 - ((r ^ (int)blockIdx.x) & 1);
}

struct Consumer {
    float s[64], o[32], peak[2], total[2];  // the peaks are kept scaled, in units of log2
    unsigned p[32], query[16];
    unsigned base, base16, q16, stage, phase;
    int group, warp, lane;

    __device__ __forceinline__ unsigned fragment(unsigned tile, int i) const {
        return tile + (warp * 16 + (lane & 15)) * 128 + (((2 * i + (lane >> 4)) ^ (lane & 7)) << 4);
    }
    __device__ __forceinline__ unsigned keys() const {
        return base16 + RING_AT / 16 + stage * (2 * TILE_BYTES / 16);
    }
    __device__ __forceinline__ void issue_qk() {
        const unsigned k16 = keys();
#pragma unroll
        for (int i = 0; i < 4; i++) {
#if Q_IN_REGS
            mma_qk(s, &query[4 * i], describe(k16, 1, 2 * i), i > 0);
#else
            mma_qk(s, describe(q16, 1, 2 * i), describe(k16, 1, 2 * i), i > 0);
#endif
        }
        wg_commit();
    }
    __device__ __forceinline__ void issue_pv() {
        const unsigned v16 = keys() + TILE_BYTES / 16;
#pragma unroll
        for (int i = 0; i < 8; i++) mma_pv(o, &p[4 * i], describe(v16, 64, 128 * i), 1);
        wg_commit();
    }
    __device__ __forceinline__ void invert(float (&factor)[2]) {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float t = total[r];
            t += __shfl_xor_sync(~0u, t, 1);
            t += __shfl_xor_sync(~0u, t, 2);
            asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(factor[r]) : "f"(t));
        }
    }
    __device__ __forceinline__ void stage_output(const float (&factor)[2]) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                :: "r"(fragment(base + OUT_AT, i)),
                   "r"(pack(o[8 * i] * factor[0], o[8 * i + 1] * factor[0])),
                   "r"(pack(o[8 * i + 2] * factor[1], o[8 * i + 3] * factor[1])),
                   "r"(pack(o[8 * i + 4] * factor[0], o[8 * i + 5] * factor[0])),
                   "r"(pack(o[8 * i + 6] * factor[1], o[8 * i + 7] * factor[1])) : "memory");
    }
    // Each warp stores its own 16 rows. A negative row means that there is nothing to store yet.
    __device__ __forceinline__ void store(const CUtensorMap* map, int row) {
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncwarp();
        if (lane == 0 && row >= 0) {
            asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
                :: "l"((u64)map), "r"(base + OUT_AT + warp * 2048), "r"(0), "r"(row + warp * 16) : "memory");
            asm volatile("cp.async.bulk.commit_group;" ::: "memory");
        }
        __syncwarp();
    }
    __device__ __forceinline__ void exponentials() {
#pragma unroll
        for (int i = 0; i < 64; i++) {
            s[i] = ex2(fmaf(s[i], SCALE, -peak[(i >> 1) & 1]));
            total[(i >> 1) & 1] += s[i];
        }
    }

    // The scores of this key tile, and the values of the one before. A FIRST step is on the diagonal of a new
    // query tile and finishes the previous one; in the very first, that product is a dummy and is dropped.
    template <bool FIRST> __device__ __forceinline__ void advance(unsigned q_tile) {
        bar_wait(base + FULL_AT + 8 * stage, phase);
#if Q_IN_REGS
        if (FIRST) {
#pragma unroll
            for (int i = 0; i < 4; i++)
                asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                    : "=r"(query[4 * i]), "=r"(query[4 * i + 1]), "=r"(query[4 * i + 2]), "=r"(query[4 * i + 3])
                    : "r"(fragment(q_tile, i)) : "memory");
        }
#endif
        if (PING_PONG) turn_wait(group);
        pin(s);
        pin(o);
        pin(p);
        wg_fence();
        issue_qk();
        wg_fence();
        issue_pv();
        if (PING_PONG == 1) turn_pass(group);
        float factor[2];
        if (FIRST) invert(factor);
        wg_wait<1>();
        pin(s);

        if (FIRST) {
            const int limit = warp * 16 + (lane >> 2) - 2 * (lane & 3);
#pragma unroll
            for (int i = 0; i < 64; i++)
                if (8 * (i >> 2) + (i & 1) - 8 * ((i >> 1) & 1) > limit) s[i] = __uint_as_float(0xff800000u);
        }
        float top[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float a = s[2 * r], b = s[2 * r + 1];
#pragma unroll
            for (int i = 1; i < 16; i++) {
                a = fmaxf(a, s[4 * i + 2 * r]);
                b = fmaxf(b, s[4 * i + 2 * r + 1]);
            }
            top[r] = fmaxf(a, b);
        }
#pragma unroll
        for (int d = 1; d <= 2; d++) {
#pragma unroll
            for (int r = 0; r < 2; r++) top[r] = fmaxf(top[r], __shfl_xor_sync(~0u, top[r], d));
        }
        if (PING_PONG == 2) turn_pass(group);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float a = __fmul_rn(top[r], SCALE);
            if (FIRST) {
                total[r] = 0.f;
            } else {
                a = fmaxf(a, peak[r]);
                factor[r] = ex2(peak[r] - a);
                total[r] *= factor[r];
            }
            peak[r] = a;
        }
#if !EARLY_WAIT
        exponentials();
        pin(s);
#endif
        wg_wait<0>();
        pin(o);
        bar_release(base + EMPTY_AT + 8 * stage, lane);
        if (FIRST) stage_output(factor);
#if EARLY_WAIT
        exponentials();  // the rescaling and the packing fill the slots between the exponentials
#endif
#pragma unroll
        for (int i = 0; i < 32; i++) o[i] = FIRST ? 0.f : o[i] * factor[(i >> 1) & 1];
#pragma unroll
        for (int i = 0; i < 32; i++) p[i] = pack(s[2 * i], s[2 * i + 1]);
        pin(o);
        pin(p);
        const bool wrap = stage == RING_STAGES - 1;
        stage = wrap ? 0u : stage + 1;
        phase ^= wrap ? 1u : 0u;
    }
};

extern "C" __global__ void __launch_bounds__(384, 1) flash(const __grid_constant__ CUtensorMap qmap, const __grid_constant__ CUtensorMap kmap, const __grid_constant__ CUtensorMap vmap, const __grid_constant__ CUtensorMap omap, int length) {
    extern __shared__ unsigned char storage[];
    const unsigned base = ((unsigned)__cvta_generic_to_shared(storage) + 1023u) & ~1023u;
    const int tid = threadIdx.x;
    const int warp = __shfl_sync(~0u, tid >> 5, 0);
    const int head = (blockIdx.x >> 1) * length;
    const int rounds = length >> 8;

    if (tid == 0) {
#pragma unroll
        for (int i = 0; i < RING_STAGES; i++) {
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(base + FULL_AT + 8 * i) : "memory");
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 8;" :: "r"(base + EMPTY_AT + 8 * i) : "memory");
        }
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    if (tid == 32) {
        prefetch_map(&qmap);
        prefetch_map(&kmap);
        prefetch_map(&vmap);
        prefetch_map(&omap);
    }
    __syncthreads();

    if (warp < 4) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (tid == 0) {
            // A stage holds the keys of its step and the values of the step before. Queries ride on its barrier:
            // any two tiles of a block take at least five steps, so a query slot is free three tiles later.
            unsigned stage = 0, phase = 1, slot = 0;
            int previous = -1;
#pragma unroll 1
            for (int i = 0; i < rounds; i++) {
                const int tile = tile_of(i, rounds);
#pragma unroll 1
                for (int j = tile; j >= 0; j--) {
                    const unsigned bar = base + FULL_AT + 8 * stage, to = base + RING_AT + stage * 2 * TILE_BYTES;
                    const int row = head + j * 128;
                    bar_wait(base + EMPTY_AT + 8 * stage, phase);
                    bar_expect(bar, TILE_BYTES * (1 + (j == tile ? 1 : 0) + (previous >= 0 ? 1 : 0)));
                    if (j == tile) tma(base + slot * TILE_BYTES, &qmap, row, bar);
                    tma(to, &kmap, row, bar);
                    if (previous >= 0) tma(to + TILE_BYTES, &vmap, previous, bar);
                    previous = row;
                    if (++stage == RING_STAGES) {
                        stage = 0;
                        phase ^= 1;
                    }
                }
                slot = slot == 2 ? 0 : slot + 1;
            }
            const unsigned bar = base + FULL_AT + 8 * stage;
            bar_wait(base + EMPTY_AT + 8 * stage, phase);
            bar_expect(bar, TILE_BYTES);
            tma(base + RING_AT + stage * 2 * TILE_BYTES + TILE_BYTES, &vmap, previous, bar);
            bar_wait(bar, phase ^ 1);
        }
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        Consumer c;
        c.base = base;
        c.base16 = (base & 0x3FFFFu) >> 4;
        c.stage = 0;
        c.phase = 0;
        c.warp = warp - 4;
        c.group = (warp - 4) >> 2;
        c.lane = tid & 31;
#pragma unroll
        for (int i = 0; i < 64; i++) c.s[i] = 0.f;
#pragma unroll
        for (int i = 0; i < 32; i++) {
            c.o[i] = 0.f;
            c.p[i] = 0u;
        }
        c.peak[0] = c.peak[1] = 0.f;
        c.total[0] = c.total[1] = 1.f;
        if (PING_PONG && c.group == 1) turn_pass(1);

        unsigned slot = 0;
        int finished = -1;
#pragma unroll 1
        for (int i = 0; i < rounds; i++) {
            const int tile = tile_of(i, rounds);
            c.q16 = c.base16 + slot * (TILE_BYTES / 16) + c.group * (TILE_BYTES / 32);
            store_wait();
            c.advance<true>(base + slot * TILE_BYTES);
            c.store(&omap, finished);
#pragma unroll 1
            for (int j = 0; j < tile; j++) c.advance<false>(0u);
            finished = head + tile * 128;
            slot = slot == 2 ? 0 : slot + 1;
        }

        store_wait();
        if (PING_PONG && c.group == 0) turn_wait(0);  // takes the other group's last pass
        bar_wait(base + FULL_AT + 8 * c.stage, c.phase);
        pin(c.o);
        pin(c.p);
        wg_fence();
        c.issue_pv();
        float factor[2];
        c.invert(factor);
        wg_wait<0>();
        pin(c.o);
        c.stage_output(factor);
        c.store(&omap, finished);
        store_wait();
    }
}
"""
)
FLASH = native.cuda(
    FLASH_SOURCE,
    RING_STAGES=RING_STAGES,
    PING_PONG=PING_PONG,
    EARLY_WAIT=EARLY_WAIT,
    Q_IN_REGS=Q_IN_REGS,
    TILE_ORDER=ORDERS[SCHEDULE],
)
SHARED = 1024 + (4 + 2 * RING_STAGES) * 128 * 128 + 128


def tensor_map(tensor, rows):
    return cu.cuTensorMapEncodeTiled(
        cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, tensor.data_ptr(),
        [cu.cuuint64_t(64), cu.cuuint64_t(tensor.numel() // 64)], [cu.cuuint64_t(128)],
        [cu.cuuint32_t(64), cu.cuuint32_t(rows)], [cu.cuuint32_t(1)] * 2,
        cu.CUtensorMapInterleave(0), cu.CUtensorMapSwizzle(3),
        cu.CUtensorMapL2promotion(2), cu.CUtensorMapFloatOOBfill(0),
    )[1]


class ModelNew(nn.Module):
    def forward(self, q, k, v):
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        batch, heads, length, dim = q.shape
        out = torch.empty_like(q)
        if q.dtype == torch.float16 and dim == 64 and length % 256 == 0:
            maps = tensor_map(q, 128), tensor_map(k, 128), tensor_map(v, 128), tensor_map(out, 16)
            FLASH.flash[(2 * batch * heads, 1), 384, SHARED](*maps, length)
            return out
        grid = (-(-length // WARPS), batch * heads)
        MODULES[q.dtype].attention[grid, 32 * WARPS](q, k, v, out, length, dim)
        return out
