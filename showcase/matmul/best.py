"""Persistent, warp-specialized TMA + wgmma for aligned fp16, and WMMA tiles for everything else."""

import torch
from torch import nn
from cuda.bindings import driver as cu

from evolve import native

GROUP_M = 16  # tune: 4, 8, 16, 32
NUM_BLOCKS = 128  # tune: 128, 132
L2_PROMO = 2  # tune: 0, 2, 3
EVICT_OUTPUT = 1  # tune: 0, 1

SHARED_BYTES = 4 * 49152 + 32768 + 128 + 1024

FAST = r"""
#include <cuda.h>
#include <cuda_fp16.h>

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 kStages = 4;
constexpr u32 kABytes = 16384;
constexpr u32 kStageBytes = 49152;

__device__ __forceinline__ void bar_wait(u32 bar, u32 parity) {
    u32 done, spins = 0;
    do {
        asm volatile(
            "{\n.reg .pred p;\n"
            "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
            "selp.u32 %0, 1, 0, p;\n}\n"
            : "=r"(done) : "r"(bar), "r"(parity) : "memory");
        if (!done && ++spins > (1u << 22)) __trap();
    } while (!done);
}

// Lane 0 arrives for its warp.
__device__ __forceinline__ void release_stage(u32 bar, u32 lane) {
    asm volatile(
        "{\n.reg .pred p;\n"
        "setp.eq.u32 p, %1, 0;\n"
        "@p mbarrier.arrive.shared::cta.b64 _, [%0];\n}\n"
        :: "r"(bar), "r"(lane) : "memory");
}

__device__ __forceinline__ void load_box(u32 dst, const CUtensorMap* map, u32 bar, int x, int y) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
        :: "r"(dst), "l"((u64)map), "r"(bar), "r"(x), "r"(y) : "memory");
}

__device__ __forceinline__ void store_box(u32 src, const CUtensorMap* map, int x, int y) {
#if EVICT_OUTPUT
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%2, %3}], [%1], %4;"
        :: "l"((u64)map), "r"(src), "r"(x), "r"(y), "l"(policy) : "memory");
#else
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
        :: "l"((u64)map), "r"(src), "r"(x), "r"(y) : "memory");
#endif
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

__device__ __forceinline__ void locate(int tile, int rows, int cols, int& row, int& col) {
    int group = tile / (GROUP_M * cols);
    int rest = tile - group * GROUP_M * cols;
    int height = min(GROUP_M, rows - group * GROUP_M);
    col = rest / height;
    row = group * GROUP_M + rest - col * height;
    if (group & 1) col = cols - 1 - col;
}

__device__ __forceinline__ u32 pack_pair(float lo, float hi) {
    u32 r;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
    return r;
}

__device__ __forceinline__ void mma_step(float (&d)[128], u64 da, u64 db, int keep) {
    asm volatile(
        "{\n.reg .pred p;\n"
        "setp.ne.b32 p, %130, 0;\n"
        "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 "
        "{@REGS@}, %128, %129, p, 1, 1, 0, 1;\n}\n"
        : @OPERANDS@
        : "l"(da), "l"(db), "r"(keep));
}

extern "C" __global__ void __launch_bounds__(384, 1) gemm(const __grid_constant__ CUtensorMap map_a, const __grid_constant__ CUtensorMap map_b, const __grid_constant__ CUtensorMap map_c, int rows, int cols, int steps) {
    extern __shared__ unsigned char raw[];
    const u32 ring = ((u32)__cvta_generic_to_shared(raw) + 1023u) & ~1023u;
    const u32 staging = ring + kStages * kStageBytes;
    const u32 full = staging + 32768;
    const u32 empty = full + 8 * kStages;
    const int warp = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 5), 0);
    const u32 lane = threadIdx.x & 31;
    const int tiles = rows * cols;

    if (threadIdx.x == 0) {
        for (u32 s = 0; s < kStages; s++) {
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(full + 8 * s) : "memory");
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 8;" :: "r"(empty + 8 * s) : "memory");
        }
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    if (threadIdx.x == 32) {
        asm volatile("prefetch.tensormap [%0];" :: "l"((u64)&map_a) : "memory");
        asm volatile("prefetch.tensormap [%0];" :: "l"((u64)&map_b) : "memory");
        asm volatile("prefetch.tensormap [%0];" :: "l"((u64)&map_c) : "memory");
    }
    __syncthreads();

    if (warp < 4) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (threadIdx.x == 0) {
            u32 it = 0;
            for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
                int row, col;
                locate(tile, rows, cols, row, col);
                #pragma unroll 1
                for (int step = 0; step < steps; step++, it++) {
                    const u32 s = it % kStages;
                    const u32 dst = ring + s * kStageBytes, bar = full + 8 * s;
                    bar_wait(empty + 8 * s, ((it / kStages) & 1) ^ 1);
                    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 49152;"
                                 :: "r"(bar) : "memory");
                    load_box(dst, &map_a, bar, step * 64, row * 128);
                    #pragma unroll
                    for (int j = 0; j < 4; j++)
                        load_box(dst + kABytes + j * 8192, &map_b, bar, col * 256 + j * 64, step * 64);
                }
            }
        }
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        const int worker = warp - 4;
        const u32 a_low = (((ring + (worker >> 2) * 8192) & 0x3FFFF) >> 4) | (1u << 16);
        const u32 b_low = (((ring + kABytes) & 0x3FFFF) >> 4) | (512u << 16);
        constexpr u64 high = (1ull << 62) | (64ull << 32);

        float d[128];
        #pragma unroll
        for (int i = 0; i < 128; i++) d[i] = 0.f;

        u32 it = 0;
        #pragma unroll 1
        for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
            int row, col;
            locate(tile, rows, cols, row, col);
            const int top = row * 128 + worker * 16, left = col * 256;

            #pragma unroll
            for (int i = 0; i < 128; i++) asm volatile("" : "+f"(d[i]) :: "memory");
            #pragma unroll 1
            for (int step = 0; step < steps; step++, it++) {
                const u32 s = it % kStages;
                const u32 offset = s * (kStageBytes >> 4);
                bar_wait(full + 8 * s, (it / kStages) & 1);
                asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
                #pragma unroll
                for (int j = 0; j < 4; j++)
                    mma_step(d, high | (u64)(a_low + offset + j * 2), high | (u64)(b_low + offset + j * 128),
                             j > 0 ? 1 : step);
                asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
                asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
                release_stage(empty + 8 * ((it - 1) % kStages), step > 0 ? lane : 1u);
            }
            asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
            #pragma unroll
            for (int i = 0; i < 128; i++) asm volatile("" : "+f"(d[i]) :: "memory");
            release_stage(empty + 8 * ((it - 1) % kStages), lane);

            // Each warp stores its 16 rows in four pieces, through two buffers of its own.
            #pragma unroll
            for (int c = 0; c < 4; c++) {
                const u32 buffer = staging + worker * 4096 + (c & 1) * 2048;
                if (lane == 0) asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
                __syncwarp();
                #pragma unroll
                for (int j = 0; j < 4; j++) {
                    const int i = c * 32 + j * 8;
                    const u32 address = buffer + (lane & 15) * 128 + (((2 * j + (lane >> 4)) ^ (lane & 7)) << 4);
                    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                                 :: "r"(address), "r"(pack_pair(d[i], d[i + 1])), "r"(pack_pair(d[i + 2], d[i + 3])),
                                    "r"(pack_pair(d[i + 4], d[i + 5])), "r"(pack_pair(d[i + 6], d[i + 7]))
                                 : "memory");
                }
                asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
                __syncwarp();
                if (lane == 0) store_box(buffer, &map_c, left + c * 64, top);
            }
            __syncwarp();
        }
        if (lane == 0) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    }
}
"""
FAST = FAST.replace("@REGS@", ", ".join(f"%{i}" for i in range(128)))
FAST = FAST.replace("@OPERANDS@", ", ".join(f'"+f"(d[{i}])' for i in range(128)))
FAST_MODULE = native.cuda(FAST, GROUP_M=GROUP_M, EVICT_OUTPUT=EVICT_OUTPUT)

TILE = 64
DEPTH = 32

SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>

using namespace nvcuda::wmma;

// Each warp has 16 rows of the tile.
extern "C" __global__ void matmul(const T* a, const T* b, T* out, int m, int k, int n) {
    __shared__ __align__(32) T a_tile[TILE][DEPTH], b_tile[DEPTH][TILE];
    __shared__ __align__(32) float result[TILE][TILE];
    int top = blockIdx.y * TILE, left = blockIdx.x * TILE, strip = threadIdx.x / 32 * 16;
    fragment<matrix_a, 16, 16, 16, T, row_major> a_part;
    fragment<matrix_b, 16, 16, 16, T, row_major> b_part;
    fragment<accumulator, 16, 16, 16, float> totals[TILE / 16];
    for (auto& total : totals) fill_fragment(total, 0.f);
    for (int start = 0; start < k; start += DEPTH) {
        for (int i = threadIdx.x; i < TILE * DEPTH; i += blockDim.x) {
            int r = top + i / DEPTH, c = start + i % DEPTH;
            a_tile[i / DEPTH][i % DEPTH] = r < m && c < k ? a[(size_t)r * k + c] : T(0.f);
            r = start + i / TILE, c = left + i % TILE;
            b_tile[i / TILE][i % TILE] = r < k && c < n ? b[(size_t)r * n + c] : T(0.f);
        }
        __syncthreads();
        for (int step = 0; step < DEPTH; step += 16) {
            load_matrix_sync(a_part, &a_tile[strip][step], DEPTH);
            for (int j = 0; j < TILE / 16; j++) {
                load_matrix_sync(b_part, &b_tile[step][16 * j], TILE);
                mma_sync(totals[j], a_part, b_part, totals[j]);
            }
        }
        __syncthreads();
    }
    for (int j = 0; j < TILE / 16; j++)
        store_matrix_sync(&result[strip][16 * j], totals[j], TILE, mem_row_major);
    __syncthreads();
    for (int i = threadIdx.x; i < TILE * TILE; i += blockDim.x) {
        int r = top + i / TILE, c = left + i % TILE;
        if (r < m && c < n) out[(size_t)r * n + c] = T(result[i / TILE][i % TILE]);
    }
}
"""
TYPES = {torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}
MODULES = {dtype: native.cuda(SOURCE, T=name, TILE=TILE, DEPTH=DEPTH) for dtype, name in TYPES.items()}


def tensor_map(tensor, box_rows):
    rows, cols = tensor.shape
    return cu.cuTensorMapEncodeTiled(
        cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, tensor.data_ptr(),
        [cu.cuuint64_t(cols), cu.cuuint64_t(rows)], [cu.cuuint64_t(cols * 2)],
        [cu.cuuint32_t(64), cu.cuuint32_t(box_rows)], [cu.cuuint32_t(1)] * 2,
        cu.CUtensorMapInterleave(0), cu.CUtensorMapSwizzle(3),
        cu.CUtensorMapL2promotion(L2_PROMO), cu.CUtensorMapFloatOOBfill(0),
    )[1]


class ModelNew(nn.Module):
    def forward(self, a, b):
        a, b = a.contiguous(), b.contiguous()
        (m, k), n = a.shape, b.shape[1]
        out = torch.empty(m, n, dtype=a.dtype, device=a.device)
        aligned = m % 128 == 0 and n % 256 == 0 and k % 64 == 0 and k > 0
        if a.dtype == torch.float16 and aligned and a.data_ptr() % 16 == 0 and b.data_ptr() % 16 == 0:
            rows, cols = m // 128, n // 256
            FAST_MODULE.gemm[min(NUM_BLOCKS, rows * cols), 384, SHARED_BYTES](
                tensor_map(a, 128), tensor_map(b, 64), tensor_map(out, 16), rows, cols, k // 64
            )
        else:
            MODULES[a.dtype].matmul[(-(-n // TILE), -(-m // TILE)), 2 * TILE](a, b, out, m, k, n)
        return out
