"""FP32 product from scaled FP16 hi and lo parts: three wgmma products, with FP32 totals."""

import torch
from torch import nn
from cuda.bindings import driver as cu

from evolve import native

PERIOD = 4  # tune: 2, 4, 8
GROUP_M = 4  # tune: 2, 4, 8, 16
PINGPONG = 1  # tune: 0, 1
A_REGS = 1  # tune: 0, 1, 2

SHARED = 7 * 32768 + 1024 + 128

REGISTERS = ", ".join(f"%{i}" for i in range(64))
OUTPUTS = ", ".join(f'"+f"(d[{i}])' for i in range(64))

WGMMA = r"""
__device__ __forceinline__ void mma_rs(float (&d)[64], const u32 (&a)[4], u64 b, int keep) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %69, 0;\n"
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {@REGISTERS@}, "
        "{%64, %65, %66, %67}, %68, p, 1, 1, 0;\n}\n"
        : @OUTPUTS@
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(keep) : "memory");
}

__device__ __forceinline__ void mma_ss(float (&d)[64], u64 a, u64 b, int keep) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %66, 0;\n"
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {@REGISTERS@}, "
        "%64, %65, p, 1, 1, 0, 0;\n}\n"
        : @OUTPUTS@
        : "l"(a), "l"(b), "r"(keep) : "memory");
}
""".replace("@REGISTERS@", REGISTERS).replace("@OUTPUTS@", OUTPUTS)

SOURCE = (
    r"""
#include <cuda.h>
#include <cuda_fp16.h>
typedef unsigned int u32;
typedef unsigned long long u64;
constexpr u32 RING = 7, TILE_BYTES = 16384, STAGE_BYTES = 32768;
"""
    + WGMMA
    + r"""
__device__ __forceinline__ void sync_cluster() {
    asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

// Powers of two that move a maximum into [2^14, 2^15), and back.
__device__ __forceinline__ int exponent_of(float peak) {
    return max((int)(__float_as_uint(peak) >> 23), 15);
}
__device__ __forceinline__ float scale_of(int e) { return __int_as_float((268 - e) << 23); }
__device__ __forceinline__ float inverse_of(int e) { return __int_as_float((e - 14) << 23); }

__device__ __forceinline__ void split(float x, float y, float scale, u32& hi, u32& lo) {
    x *= scale;
    y *= scale;
    __half2 h = __floats2half2_rn(x, y);
    float2 f = __half22float2(h);
    __half2 l = __floats2half2_rn((x - f.x) * 2048.f, (y - f.y) * 2048.f);
    hi = *reinterpret_cast<u32*>(&h);
    lo = *reinterpret_cast<u32*>(&l);
}

__device__ __forceinline__ void fetch(float (&v)[4], const float* p, bool valid) {
    float4 x = make_float4(0.f, 0.f, 0.f, 0.f);
    if (valid) x = __ldcs((const float4*)p);
    v[0] = x.x;
    v[1] = x.y;
    v[2] = x.z;
    v[3] = x.w;
}

// Every 32 values of K become 128 bytes: 32 hi halves, then 32 lo halves.
// Within them, K is permuted in the same way for A and B.
extern "C" __global__ void __cluster_dims__(8, 1, 1) __launch_bounds__(512, 2)
prepare(const float* a, const float* b, float* pa, float* pb, float* sa, float* sb, int k, int n, int b_blocks) {
    __shared__ float partial[16][32];
    __shared__ float block_peak[32];
    __shared__ float scales[32];
    const int t = threadIdx.x, lane = t & 31, warp = t >> 5, q = t & 3;
    const int nk = k >> 5, last = (nk - 1) >> 7;
    float v[8][4];

    if ((int)blockIdx.x < b_blocks) {
        // A cluster holds 32 columns of B.
        const int rank = blockIdx.x & 7, n0 = (blockIdx.x >> 3) * 32, c = (lane >> 2) * 4;
        const int kb0 = rank * 16 + warp;
        auto load = [&](int r) {
            const int kb = kb0 + r * 128;
            const float* p = b + (size_t)(kb * 32 + q * 4) * n + n0 + c;
            #pragma unroll
            for (int i = 0; i < 8; i++) fetch(v[i], p + (size_t)((i >> 2) * 16 + (i & 3)) * n, kb < nk);
        };
        float peak[4] = {0.f, 0.f, 0.f, 0.f};
        int r = last;
        #pragma unroll 1
        do {
            load(r);
            #pragma unroll
            for (int i = 0; i < 8; i++) {
                #pragma unroll
                for (int j = 0; j < 4; j++) peak[j] = fmaxf(peak[j], fabsf(v[i][j]));
            }
        } while (--r >= 0);
        #pragma unroll
        for (int j = 0; j < 4; j++) {
            peak[j] = fmaxf(peak[j], __shfl_xor_sync(0xffffffffu, peak[j], 1));
            peak[j] = fmaxf(peak[j], __shfl_xor_sync(0xffffffffu, peak[j], 2));
        }
        partial[warp][lane] = q == 0 ? peak[0] : q == 1 ? peak[1] : q == 2 ? peak[2] : peak[3];
        __syncthreads();
        if (t < 32) {
            float x = 0.f;
            #pragma unroll
            for (int w = 0; w < 16; w++) x = fmaxf(x, partial[w][t]);
            block_peak[t] = x;
        }
        __syncwarp();
        sync_cluster();
        if (t < 32) {
            const u32 mine = (u32)__cvta_generic_to_shared(&block_peak[t]);
            float y[8], x = 0.f;
            #pragma unroll
            for (int w = 0; w < 8; w++) {
                u32 remote;
                asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(mine), "r"(w));
                asm volatile("ld.shared::cluster.f32 %0, [%1];" : "=f"(y[w]) : "r"(remote) : "memory");
            }
            #pragma unroll
            for (int w = 0; w < 8; w++) x = fmaxf(x, y[w]);
            const int e = exponent_of(x);
            scales[t] = scale_of(e);
            if (rank == 0) sb[n0 + t] = inverse_of(e);
        }
        __syncthreads();
        asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
        r = 0;
        #pragma unroll 1
        while (true) {
            const int kb = kb0 + r * 128;
            if (kb < nk) {
                #pragma unroll
                for (int j = 0; j < 4; j++) {
                    const float s = scales[c + j];
                    uint4 hi, lo;
                    split(v[0][j], v[1][j], s, hi.x, lo.x);
                    split(v[2][j], v[3][j], s, hi.y, lo.y);
                    split(v[4][j], v[5][j], s, hi.z, lo.z);
                    split(v[6][j], v[7][j], s, hi.w, lo.w);
                    uint4* p = (uint4*)(pb + (size_t)(n0 + c + j) * k + kb * 32 + q * 4);
                    p[0] = hi;
                    p[4] = lo;
                }
            }
            if (++r > last) break;
            load(r);
        }
        __syncwarp();
        asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
    } else {
        // Four warps hold a row of A.
        const int row = ((int)blockIdx.x - b_blocks) * 4 + (t >> 7), kb0 = (t & 127) >> 2;
        const size_t start = (size_t)row * k + q * 4;
        auto load = [&](int r) {
            #pragma unroll
            for (int i = 0; i < 8; i++) {
                const int kb = kb0 + r * 128 + (i >> 1) * 32;
                fetch(v[i], a + start + kb * 32 + (i & 1) * 16, kb < nk);
            }
        };
        float peak = 0.f;
        int r = last;
        #pragma unroll 1
        do {
            load(r);
            #pragma unroll
            for (int i = 0; i < 8; i++) {
                #pragma unroll
                for (int j = 0; j < 4; j++) peak = fmaxf(peak, fabsf(v[i][j]));
            }
        } while (--r >= 0);
        peak = __uint_as_float(__reduce_max_sync(0xffffffffu, __float_as_uint(peak)));
        if (lane == 0) block_peak[warp] = peak;
        __syncthreads();
        #pragma unroll
        for (int w = 0; w < 4; w++) peak = fmaxf(peak, block_peak[(warp & 12) + w]);
        const int e = exponent_of(peak);
        const float s = scale_of(e);
        if ((t & 127) == 0) sa[row] = inverse_of(e);
        r = 0;
        #pragma unroll 1
        while (true) {
            #pragma unroll
            for (int i = 0; i < 4; i++) {
                const int kb = kb0 + r * 128 + i * 32;
                if (kb < nk) {
                    uint4 hi, lo;
                    split(v[2 * i][0], v[2 * i][1], s, hi.x, lo.x);
                    split(v[2 * i][2], v[2 * i][3], s, hi.y, lo.y);
                    split(v[2 * i + 1][0], v[2 * i + 1][1], s, hi.z, lo.z);
                    split(v[2 * i + 1][2], v[2 * i + 1][3], s, hi.w, lo.w);
                    uint4* p = (uint4*)(pa + start + kb * 32);
                    p[0] = hi;
                    p[4] = lo;
                }
            }
            if (++r > last) break;
            load(r);
        }
    }
}

__device__ __forceinline__ void wait_for(u32 bar, u32 parity) {
    u32 done;
    int spins = 0;
    #pragma unroll 1
    do {
        asm volatile("{\n.reg .pred p;\n"
            "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
            "selp.u32 %0, 1, 0, p;\n}\n" : "=r"(done) : "r"(bar), "r"(parity) : "memory");
        if (++spins > (1 << 22)) __trap();
    } while (!done);
}

// Lanes 0 and 1 each tell one block of the pair.
__device__ __forceinline__ void release_slot(u32 bar, int lane) {
    asm volatile("{\n.reg .pred p;\nsetp.lt.s32 p, %1, 2;\n"
        "@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n}\n" :: "r"(bar), "r"(lane) : "memory");
}

__device__ __forceinline__ void locate(int tile, int tm, int tn, int rank, int& top, int& left) {
    int group = tile / (GROUP_M * tn), rest = tile - group * GROUP_M * tn;
    int rows = max(1, min(GROUP_M, tm - group * GROUP_M));
    top = (group * GROUP_M + rest % rows) * 256 + rank * 128;
    left = rest / rows * 128;
}

__device__ __forceinline__ u64 describe(u32 address) {
    return (u64)(((address & 0x3ffffu) >> 4) | (1u << 16)) | (64ull << 32) | (1ull << 62);
}

__device__ __forceinline__ void pin(float (&d)[64]) {
    #pragma unroll
    for (int i = 0; i < 64; i++) asm volatile("" : "+f"(d[i]) :: "memory");
}

// The smaller power of two goes first, so that nothing overflows on the way.
__device__ __forceinline__ float unscale(float x, float r, float c) {
    return (x * fminf(r, c)) * fmaxf(r, c);
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(256, 1)
matmul(const __grid_constant__ CUtensorMap map_a, const __grid_constant__ CUtensorMap map_b,
       const float* sa, const float* sb, float* out, int n, int nk, int tm, int tn) {
    extern __shared__ unsigned char storage[];
    const u32 base = ((u32)__cvta_generic_to_shared(storage) + 1023u) & ~1023u;
    const u32 full = base + RING * STAGE_BYTES, empty = full + RING * 8;
    const int tid = threadIdx.x, lane = tid & 31;
    const int warp = __shfl_sync(0xffffffffu, tid >> 5, 0), wg = warp >> 2;
    const int rank = blockIdx.x & 1, first = blockIdx.x >> 1, stride = gridDim.x >> 1;
    const int tiles = tm * tn;

    if (tid == 0) {
        for (u32 s = 0; s < RING; s++) {
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(full + s * 8) : "memory");
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 16;" :: "r"(empty + s * 8) : "memory");
        }
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        asm volatile("fence.proxy.async;" ::: "memory");
    }
    __syncthreads();
    sync_cluster();

    // Warp 0 loads the even stages and warp 5 the odd ones, across tile boundaries.
    const bool producer = warp == 0 || warp == 5;
    int p_tile = first, p_k = wg, p_top, p_left;
    u32 p_it = wg;
    locate(p_tile, tm, tn, rank, p_top, p_left);
    const u64 address_a = (u64)&map_a, address_b = (u64)&map_b;
    auto refill = [&]() {
        if (p_tile < tiles) {
            const u32 s = p_it % RING;
            if (p_it >= RING) wait_for(empty + s * 8, ((p_it / RING) & 1) ^ 1);
            if (lane == 0) {
                const u32 bar = full + s * 8, dst = base + s * STAGE_BYTES;
                asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 32768;"
                    :: "r"(bar) : "memory");
                asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                    ".multicast::cluster [%0], [%1, {%3, %4}], [%2], %5;"
                    :: "r"(dst + TILE_BYTES + rank * 8192), "l"(address_b), "r"(bar), "r"(p_k * 32),
                       "r"(p_left + rank * 64), "h"((unsigned short)3) : "memory");
                asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                    " [%0], [%1, {%3, %4}], [%2];"
                    :: "r"(dst), "l"(address_a), "r"(bar), "r"(p_k * 32), "r"(p_top) : "memory");
            }
            p_it += 2;
            p_k += 2;
            if (p_k >= nk) {
                p_k = wg;
                p_tile += stride;
                locate(p_tile, tm, tn, rank, p_top, p_left);
            }
        }
        __syncwarp();
    };
    if (producer) {
        #pragma unroll 1
        for (int s = 0; s < 3; s++) refill();
    }

    u32 release;
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(release) : "r"(empty), "r"(lane & 1));
    const u32 offset = (warp * 16 + (lane & 15)) * 128 + (((lane >> 4) ^ (lane & 7)) << 4);

#if PINGPONG
    if (wg == 1) asm volatile("bar.arrive 1, 256;" ::: "memory");
#endif

    u32 it = 0;
    #pragma unroll 1
    for (int tile = first; tile < tiles; tile += stride) {
        float acc[64], cross[64], total[64];
        #pragma unroll
        for (int i = 0; i < 64; i++) {
            acc[i] = 0.f;
            cross[i] = 0.f;
            total[i] = 0.f;
        }

        #pragma unroll 1
        for (int kb = 0; kb < nk; kb += 2 * PERIOD) {
            #pragma unroll
            for (int p = 0; p < PERIOD; p++) {
                u32 slot[2];
                u32 frag[2][4][4];
                #pragma unroll
                for (int h = 0; h < 2; h++) {
                    slot[h] = (it + h) % RING;
                    wait_for(full + slot[h] * 8, ((it + h) / RING) & 1);
                }
                it += 2;
                __syncwarp();
#if A_REGS > 0
                #pragma unroll
                for (int h = 0; h < 2; h++) {
                    #pragma unroll
                    for (int s = 0; s < 2 * A_REGS; s++)
                        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                            : "=r"(frag[h][s][0]), "=r"(frag[h][s][1]), "=r"(frag[h][s][2]), "=r"(frag[h][s][3])
                            : "r"(base + slot[h] * STAGE_BYTES + (offset ^ (s * 32))) : "memory");
                }
#endif
                pin(acc);
                pin(cross);
#if PINGPONG
                asm volatile("bar.sync %0, 256;" :: "r"(1 + wg) : "memory");
#endif
                asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
                #pragma unroll
                for (int h = 0; h < 2; h++) {
                    const u32 stage = base + slot[h] * STAGE_BYTES;
                    const u64 da = describe(stage + wg * 8192), db = describe(stage + TILE_BYTES);
                    #pragma unroll
                    for (int s = 0; s < 2; s++) {
#if A_REGS == 2
                        mma_rs(cross, frag[h][2 + s], db + 2 * s, 1);
#else
                        mma_ss(cross, da + 4 + 2 * s, db + 2 * s, 1);
#endif
#if A_REGS > 0
                        mma_rs(acc, frag[h][s], db + 2 * s, (p | h | s) != 0);
                        mma_rs(cross, frag[h][s], db + 4 + 2 * s, 1);
#else
                        mma_ss(acc, da + 2 * s, db + 2 * s, (p | h | s) != 0);
                        mma_ss(cross, da + 2 * s, db + 4 + 2 * s, 1);
#endif
                    }
                    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
                }
#if PINGPONG
                asm volatile("bar.arrive %0, 256;" :: "r"(2 - wg) : "memory");
#endif
                asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
                release_slot(release + slot[0] * 8, lane);
                asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
                pin(acc);
                pin(cross);
                release_slot(release + slot[1] * 8, lane);
                __syncwarp();
                if (producer) refill();
            }
            #pragma unroll
            for (int i = 0; i < 64; i++) total[i] += acc[i];
        }

        int top, left;
        locate(tile, tm, tn, rank, top, left);
        const int row = top + warp * 16 + (lane >> 2), col = left + (lane & 3) * 2;
        const float r0 = __ldg(sa + row), r1 = __ldg(sa + row + 8);
        float2 cs[16];
        #pragma unroll
        for (int j = 0; j < 16; j++) cs[j] = __ldg((const float2*)(sb + col + j * 8));
        #pragma unroll
        for (int i = 0; i < 64; i++) total[i] = fmaf(cross[i], 1.f / 2048.f, total[i]);
        float* p0 = out + (size_t)row * n + col;
        float* p1 = p0 + (size_t)8 * n;
        #pragma unroll
        for (int j = 0; j < 16; j++) {
            __stcs((float2*)(p0 + j * 8),
                make_float2(unscale(total[j * 4], r0, cs[j].x), unscale(total[j * 4 + 1], r0, cs[j].y)));
            __stcs((float2*)(p1 + j * 8),
                make_float2(unscale(total[j * 4 + 2], r1, cs[j].x), unscale(total[j * 4 + 3], r1, cs[j].y)));
        }
        __syncwarp();
    }
#if PINGPONG
    if (wg == 0) asm volatile("bar.sync 1, 256;" ::: "memory");
#endif
    sync_cluster();
}
"""
)
module = native.cuda(SOURCE, PERIOD=PERIOD, GROUP_M=GROUP_M, PINGPONG=PINGPONG, A_REGS=A_REGS)


def tensor_map(tensor, box_rows):
    rows, cols = tensor.shape
    return cu.cuTensorMapEncodeTiled(
        cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 2, tensor.data_ptr(),
        [cu.cuuint64_t(cols), cu.cuuint64_t(rows)], [cu.cuuint64_t(cols * 4)],
        [cu.cuuint32_t(32), cu.cuuint32_t(box_rows)], [cu.cuuint32_t(1)] * 2,
        cu.CUtensorMapInterleave(0), cu.CUtensorMapSwizzle(3),
        cu.CUtensorMapL2promotion(2), cu.CUtensorMapFloatOOBfill(0),
    )[1]


def fit(x, rows, cols):
    if tuple(x.shape) != (rows, cols):
        x = nn.functional.pad(x, (0, cols - x.shape[1], 0, rows - x.shape[0]))
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 16 else x


class ModelNew(nn.Module):
    def forward(self, a, b):
        (rows, depth), cols = a.shape, b.shape[1]
        tm, tn = -(-rows // 256), -(-cols // 128)
        m, n, k = tm * 256, tn * 128, -(-depth // 512) * 512
        a, b = fit(a, m, k), fit(b, k, n)

        # The packed FP16 parts take one 32-bit word for each value.
        pa, pb = a.new_empty((m, k)), a.new_empty((n, k))
        sa, sb = a.new_empty((m,)), a.new_empty((n,))
        out = a.new_empty((m, n))
        map_a, map_b = tensor_map(pa, 128), tensor_map(pb, 64)
        sms = torch.cuda.get_device_properties(a.device).multi_processor_count
        blocks = 2 * min(sms // 2, tm * tn)
        b_blocks = n // 32 * 8

        module.prepare[(b_blocks + m // 4, 1), 512](a, b, pa, pb, sa, sb, k, n, b_blocks)
        module.matmul[(blocks, 1), 256, SHARED](map_a, map_b, sa, sb, out, n, k // 32, tm, tn)
        if (m, n) != (rows, cols):
            out = out[:rows, :cols].contiguous()
        return out
