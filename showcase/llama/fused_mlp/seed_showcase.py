# optional seed
"""The whole MLP as one persistent, stream-K balanced TMA + wgmma kernel. WMMA for other shapes."""

import functools

import torch
from cuda.bindings import driver as cu
from torch import nn

from evolve import native

PAIRING = 2  # tune: 1, 2
HELPERS = 2  # tune: 1, 2, 3
HANDOVER = 12  # tune: 8, 9, 10, 11, 12, 13, 14, 16
STREAM_WEIGHTS = 0  # tune: 0, 1
PROMOTION = 3  # tune: 2, 3

TILE = 64
DEPTH = 32
BLOCKS = 132
SHARED_BYTES = 4 * 49152 + 32768 + 1024 + 128


def wgmma():
    registers = "{" + ", ".join(f"%{i}" for i in range(128)) + "}"
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(128))
    return f"""
__device__ __forceinline__ void multiply(float (&d)[128], u64 a, u64 b, int keep) {{
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, %130, 0; "
                 "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {registers}, "
                 "%128, %129, p, 1, 1, 0, 0; }}"
                 : {outputs} : "l"(a), "l"(b), "r"(keep));
}}
"""


HEAD = """
#include <cuda.h>
#include <cuda_fp16.h>

typedef unsigned int u32;
typedef unsigned long long u64;
"""

BODY = r"""
// The work list. Block b has the gate/up tiles b, b + 132, ... The first 28 blocks have six, and so
// the next 28 * HELPERS blocks each do HANDOVER steps of their down tiles. Then b has down tile b.
constexpr int kBlocks = 132, kTiles = 688, kHeavy = 28, kDownTiles = 128, kGateSteps = 32, kDownSteps = 86;
// The state: 16 rows of 64 flags for hidden tiles, the flags of the partials, and each block's epoch.
constexpr int kPartialFlags = 1024, kEpochs = 1280;
constexpr u32 kStage = 49152, kStaging = 4 * kStage, kFull = kStaging + 32768, kEmpty = kFull + 32;
constexpr u32 kStaged = kEmpty + 32, kFreed = kStaged + 8, kDumped = kFreed + 8;
constexpr u64 kNormal = 0x1000000000000000ull;
constexpr u64 kWeightHint = STREAM_WEIGHTS ? 0x12F0000000000000ull : 0x1000000000000000ull;

__device__ __forceinline__ void bar_init(u32 bar, u32 count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(bar), "r"(count) : "memory");
}

__device__ __forceinline__ void bar_arrive(u32 bar) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(bar) : "memory");
}

__device__ __forceinline__ bool bar_try(u32 bar, u32 parity) {
    u32 done;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(bar), "r"(parity) : "memory");
    return done != 0;
}

__device__ __forceinline__ void bar_wait(u32 bar, u32 parity) {
    int spins = 0;
    #pragma unroll 1
    while (!bar_try(bar, parity)) {
        if (++spins > (1 << 22)) __trap();
    }
}

__device__ __forceinline__ void sync_pair() {
#if PAIRING == 2
    asm volatile("barrier.cluster.arrive;" ::: "memory");
    asm volatile("barrier.cluster.wait;" ::: "memory");
#else
    __syncthreads();
#endif
}

__device__ __forceinline__ int read_flag(const int* flag) {
    int value;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    return value;
}

__device__ __forceinline__ void publish(int* flag, int value) {
    asm volatile("st.release.gpu.global.s32 [%0], %1;" :: "l"(flag), "r"(value) : "memory");
}

// Each consumer warp tells every block of the pair that it has finished with a stage.
__device__ __forceinline__ void give_back(u32 base, u32 step, int lane) {
    u32 bar = base + kEmpty + (step & 3) * 8;
    if (lane < PAIRING) {
#if PAIRING == 2
        asm volatile("{ .reg .b32 ra; mapa.shared::cluster.u32 ra, %0, %1; "
                     "mbarrier.arrive.shared::cluster.b64 _, [ra]; }" :: "r"(bar), "r"(lane) : "memory");
#else
        bar_arrive(bar);
#endif
    }
}

__device__ __forceinline__ void load_box(u32 dst, const CUtensorMap* map, u32 bar, int col, int row, u64 hint) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1, {%3, %4}], [%2], %5;"
                 :: "r"(dst), "l"(map), "r"(bar), "r"(col), "r"(row), "l"(hint) : "memory");
}

__device__ __forceinline__ void load_both(u32 dst, const CUtensorMap* map, u32 bar, int col, int row, u64 hint) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster.L2::cache_hint [%0], [%1, {%3, %4}], [%2], %5, %6;"
                 :: "r"(dst), "l"(map), "r"(bar), "r"(col), "r"(row), "h"((unsigned short)3), "l"(hint)
                 : "memory");
}

__device__ __forceinline__ void store_box(const CUtensorMap* map, u32 src, int col, int row) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
                 :: "l"(map), "r"(src), "r"(col), "r"(row) : "memory");
}

// Fills one stage. In a pair, each block fetches one half of the weight tile for both.
__device__ __forceinline__ void fill_stage(u32 base, u32 step, const CUtensorMap* a, const CUtensorMap* b0,
                                           const CUtensorMap* b1, int k, int row, int row0, int row1) {
    u32 bar = base + kFull + (step & 3) * 8, stage = base + (step & 3) * kStage;
    bar_wait(base + kEmpty + (step & 3) * 8, ((step >> 2) & 1) ^ 1);
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(bar), "r"(49152) : "memory");
#if PAIRING == 2
    if (blockIdx.x & 1) load_both(stage + 32768, b1, bar, k * 64, row1, kWeightHint);
    else load_both(stage + 16384, b0, bar, k * 64, row0, kWeightHint);
#else
    load_box(stage + 16384, b0, bar, k * 64, row0, kWeightHint);
    load_box(stage + 32768, b1, bar, k * 64, row1, kWeightHint);
#endif
    load_box(stage, a, bar, k * 64, row, kNormal);
}

// The whole warp looks at a row of flags at once, so it seldom has to look again.
__device__ __forceinline__ void feed_down(u32 base, u32& step, const CUtensorMap* hidden, const CUtensorMap* down,
                                          const int* state, int epoch, int tile, int from, int to, int lane) {
    const int* flags = state + (tile & 15) * 64;
    const int row = (tile & 15) * 128, col = (tile >> 4) * 256;
    int ready = 0;
    #pragma unroll 1
    for (int k = from; k < to; k++, step++) {
        if (ready <= (k >> 1)) {
            int spins = 0;
            do {
                u32 low = __ballot_sync(0xffffffffu, read_flag(flags + lane) == epoch);
                if (low != 0xffffffffu) {
                    ready = __ffs((int)~low) - 1;
                } else {
                    u32 high = __ballot_sync(0xffffffffu, read_flag(flags + 32 + lane) == epoch);
                    ready = 31 + __ffs((int)~high);
                }
                if (++spins > (1 << 21)) __trap();
            } while (ready <= (k >> 1));
            __syncwarp();
            asm volatile("fence.proxy.async;" ::: "memory");
        }
        if (lane == 0) fill_stage(base, step, hidden, down, down, k, row, col, col + 128);
        __syncwarp();
    }
}

__device__ __forceinline__ u64 describe(u32 address) {
    return (u64)(((address & 0x3FFFF) >> 4) | 0x10000u) | (0x40000040ull << 32);
}

__device__ __forceinline__ void pin(float (&d)[128]) {
    #pragma unroll
    for (int i = 0; i < 128; i++) asm volatile("" : "+f"(d[i]) :: "memory");
}

__device__ __forceinline__ void accumulate(float (&d)[128], u32 base, u32& step, int steps, int keep,
                                           int group, int lane) {
    pin(d);
    #pragma unroll 1
    for (int k = 0; k < steps; k++) {
        u32 stage = base + (step & 3) * kStage;
        u64 a = describe(stage + group * 8192), b = describe(stage + 16384);
        bar_wait(base + kFull + (step & 3) * 8, (step >> 2) & 1);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        #pragma unroll
        for (int j = 0; j < 4; j++) multiply(d, a + 2 * j, b + 2 * j, j > 0 ? 1 : (k | keep));
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
        if (k > 0) give_back(base, step - 1, lane);
        step++;
    }
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin(d);
    give_back(base, step - 1, lane);
}

__device__ __forceinline__ float swiglu(float g, float u) {
    float h = 0.5f * g, t;
    asm("tanh.approx.f32 %0, %1;" : "=f"(t) : "f"(h));
    return fmaf(h, t, h) * u;
}

__device__ __forceinline__ u32 pack_two(float low, float high) {
    u32 r;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
    return r;
}

// Writes 16 rows by 16 columns into a swizzled buffer of 16 rows by 64 columns.
__device__ __forceinline__ void put(u32 buffer, int j, int lane, const u32 (&r)[4]) {
    u32 address = buffer + (lane & 15) * 128 + (((2 * j + (lane >> 4)) ^ (lane & 7)) << 4);
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(address), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
}

extern "C" __global__ void @CLUSTER@__launch_bounds__(384, 1) mlp(const __grid_constant__ CUtensorMap x, const __grid_constant__ CUtensorMap gate, const __grid_constant__ CUtensorMap up, const __grid_constant__ CUtensorMap hidden, const __grid_constant__ CUtensorMap down, const __grid_constant__ CUtensorMap result, float* partials, int* state) {
    extern __shared__ unsigned char pool[];
    const u32 base = ((u32)__cvta_generic_to_shared(pool) + 1023u) & ~1023u;
    const int warp = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 5), 0), lane = threadIdx.x & 31;
    const int me = blockIdx.x, slot = me - kHeavy;
    const bool heavy = me < kHeavy, helper = slot >= 0 && slot < kHeavy * HELPERS;
    const int own_start = heavy ? HELPERS * HANDOVER : 0;

    if (threadIdx.x == 0) {
        for (int s = 0; s < 4; s++) {
            bar_init(base + kFull + s * 8, 1);
            bar_init(base + kEmpty + s * 8, 8 * PAIRING);
        }
        bar_init(base + kStaged, 8);
        bar_init(base + kFreed, 1);
        bar_init(base + kDumped, 8);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    if (threadIdx.x == 32) {
        asm volatile("prefetch.tensormap [%0];" :: "l"(&x) : "memory");
        asm volatile("prefetch.tensormap [%0];" :: "l"(&gate) : "memory");
        asm volatile("prefetch.tensormap [%0];" :: "l"(&up) : "memory");
        asm volatile("prefetch.tensormap [%0];" :: "l"(&hidden) : "memory");
        asm volatile("prefetch.tensormap [%0];" :: "l"(&down) : "memory");
        asm volatile("prefetch.tensormap [%0];" :: "l"(&result) : "memory");
    }
    __syncwarp();
    sync_pair();

    if (warp < 4) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
        if (warp == 0) {
            // The producer.
            const int previous = *(volatile int*)(state + kEpochs + me);
            u32 step = 0;
            #pragma unroll 1
            for (int tile = me; tile < kTiles; tile += kBlocks) {
                int row = (tile & 15) * 128, col = (tile >> 4) * 128;
                #pragma unroll 1
                for (int k = 0; k < kGateSteps; k++, step++) {
                    if (lane == 0) fill_stage(base, step, &x, &gate, &up, k, row, col, col);
                    __syncwarp();
                }
            }
            const int epoch = previous + 1;
            if (helper) {
                int from = slot / kHeavy * HANDOVER;
                feed_down(base, step, &hidden, &down, state, epoch, slot % kHeavy, from, from + HANDOVER, lane);
            }
            if (me < kDownTiles) {
                feed_down(base, step, &hidden, &down, state, epoch, me, own_start, kDownSteps, lane);
                // Every warp that needs the old epoch has used it by now.
                if (lane == 0) state[kEpochs + me] = epoch;
            }
        } else if (warp == 1 && lane == 0) {
            // Stores hidden tiles and publishes the flags.
            const int epoch = *(volatile int*)(state + kEpochs + me) + 1;
            u32 turn = 0;
            #pragma unroll 1
            for (int tile = me; tile < kTiles; tile += kBlocks, turn++) {
                int row = (tile & 15) * 128, col = (tile >> 4) * 128;
                bar_wait(base + kStaged, turn & 1);
                store_box(&hidden, base + kStaging, col, row);
                store_box(&hidden, base + kStaging + 16384, col + 64, row);
                asm volatile("cp.async.bulk.commit_group;" ::: "memory");
                asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
                asm volatile("fence.proxy.async;" ::: "memory");
                publish(state + (tile & 15) * 64 + (tile >> 4), epoch);
                bar_arrive(base + kFreed);
            }
            if (helper) {
                bar_wait(base + kDumped, 0);
                __threadfence();
                publish(state + kPartialFlags + slot, epoch);
            }
            if (me >= kDownTiles) state[kEpochs + me] = epoch;
        }
        __syncwarp();
#if PAIRING == 2
        sync_pair();
#endif
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
        const int previous = *(volatile int*)(state + kEpochs + me);
        const int strip = warp - 4, group = strip >> 2, thread = strip * 32 + lane;
        const u32 staging = base + kStaging + strip * 2048;
        u32 step = 0, turn = 0;
        float d[128];
        #pragma unroll
        for (int i = 0; i < 128; i++) d[i] = 0.f;

        #pragma unroll 1
        for (int tile = me; tile < kTiles; tile += kBlocks, turn++) {
            accumulate(d, base, step, kGateSteps, 0, group, lane);
            bar_wait(base + kFreed, (turn & 1) ^ 1);
            __syncwarp();
            #pragma unroll
            for (int j = 0; j < 8; j++) {
                u32 r[4];
                #pragma unroll
                for (int q = 0; q < 4; q++) {
                    int i = j * 8 + q * 2;
                    r[q] = pack_two(swiglu(d[i], d[i + 64]), swiglu(d[i + 1], d[i + 65]));
                }
                put(staging + (j >> 2) * 16384, j & 3, lane, r);
            }
            asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
            __syncwarp();
            if (lane == 0) bar_arrive(base + kStaged);
            __syncwarp();
        }

        if (helper) {
            accumulate(d, base, step, HANDOVER, 0, group, lane);
            float4* to = reinterpret_cast<float4*>(partials) + slot * 8192 + thread;
            #pragma unroll
            for (int i = 0; i < 32; i++)
                __stcg(to + i * 256, make_float4(d[4 * i], d[4 * i + 1], d[4 * i + 2], d[4 * i + 3]));
            __syncwarp();
            if (lane == 0) bar_arrive(base + kDumped);
            __syncwarp();
        }

        if (me < kDownTiles) {
            #pragma unroll
            for (int i = 0; i < 128; i++) d[i] = 0.f;
            if (heavy) {
                if (lane < HELPERS) {
                    int spins = 0;
                    while (read_flag(state + kPartialFlags + lane * kHeavy + me) != previous + 1) {
                        if (++spins > (1 << 21)) __trap();
                    }
                }
                __syncwarp();
                #pragma unroll
                for (int h = 0; h < HELPERS; h++) {
                    const float4* from = reinterpret_cast<const float4*>(partials) + (h * kHeavy + me) * 8192 + thread;
                    #pragma unroll
                    for (int i = 0; i < 32; i++) {
                        float4 v = __ldcg(from + i * 256);
                        if (h == 0) {
                            d[4 * i] = v.x; d[4 * i + 1] = v.y; d[4 * i + 2] = v.z; d[4 * i + 3] = v.w;
                        } else {
                            d[4 * i] += v.x; d[4 * i + 1] += v.y; d[4 * i + 2] += v.z; d[4 * i + 3] += v.w;
                        }
                    }
                }
            }
            accumulate(d, base, step, kDownSteps - own_start, 1, group, lane);

            // Each warp sends its 16 rows out as boxes of 64 columns, through two buffers of its own.
            bar_wait(base + kFreed, (turn & 1) ^ 1);
            const int row = (me & 15) * 128 + strip * 16, col = (me >> 4) * 256;
            #pragma unroll
            for (int box = 0; box < 4; box++) {
                u32 buffer = staging + (box & 1) * 16384;
                if (box >= 2 && lane == 0) asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
                __syncwarp();
                #pragma unroll
                for (int j = 0; j < 4; j++) {
                    u32 r[4];
                    #pragma unroll
                    for (int q = 0; q < 4; q++) {
                        int i = box * 32 + j * 8 + q * 2;
                        r[q] = pack_two(d[i], d[i + 1]);
                    }
                    put(buffer, j, lane, r);
                }
                asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
                __syncwarp();
                if (lane == 0) {
                    store_box(&result, buffer, col + box * 64, row);
                    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
                }
            }
            if (lane == 0) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
        }
        __syncwarp();
#if PAIRING == 2
        sync_pair();
#endif
    }
}
"""
FAST_SOURCE = HEAD + wgmma() + BODY.replace("@CLUSTER@", "__cluster_dims__(2, 1, 1) " if PAIRING == 2 else "")
FAST = native.cuda(FAST_SOURCE, PAIRING=PAIRING, HELPERS=HELPERS, HANDOVER=HANDOVER, STREAM_WEIGHTS=STREAM_WEIGHTS)

SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>

using namespace nvcuda::wmma;

// Each warp has 16 rows of the tile. b has a row for each column of the result.
extern "C" __global__ void linear(const T* a, const T* b, T* out, int m, int k, int n) {
    __shared__ __align__(32) T a_tile[TILE][DEPTH], b_tile[TILE][DEPTH];
    __shared__ __align__(32) float result[TILE][TILE];
    int top = blockIdx.y * TILE, left = blockIdx.x * TILE, strip = threadIdx.x / 32 * 16;
    fragment<matrix_a, 16, 16, 16, T, row_major> a_part;
    fragment<matrix_b, 16, 16, 16, T, col_major> b_part;
    fragment<accumulator, 16, 16, 16, float> totals[TILE / 16];
    for (auto& total : totals) fill_fragment(total, 0.f);
    for (int start = 0; start < k; start += DEPTH) {
        for (int i = threadIdx.x; i < TILE * DEPTH; i += blockDim.x) {
            int r = top + i / DEPTH, c = left + i / DEPTH, inner = start + i % DEPTH;
            a_tile[i / DEPTH][i % DEPTH] = r < m && inner < k ? a[(size_t)r * k + inner] : T(0.f);
            b_tile[i / DEPTH][i % DEPTH] = c < n && inner < k ? b[(size_t)c * k + inner] : T(0.f);
        }
        __syncthreads();
        for (int step = 0; step < DEPTH; step += 16) {
            load_matrix_sync(a_part, &a_tile[strip][step], DEPTH);
            for (int j = 0; j < TILE / 16; j++) {
                load_matrix_sync(b_part, &b_tile[16 * j][step], DEPTH);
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

extern "C" __global__ void gating(T* gate, const T* up, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) gate[i] = T(float(gate[i]) / (1 + expf(-float(gate[i]))) * float(up[i]));
}
"""
TYPES = {torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}
MODULES = {dtype: native.cuda(SOURCE, T=name, TILE=TILE, DEPTH=DEPTH) for dtype, name in TYPES.items()}


def linear(x, weight):
    (m, k), n = x.shape, len(weight)
    out = torch.empty(m, n, dtype=x.dtype, device=x.device)
    MODULES[x.dtype].linear[(-(-n // TILE), -(-m // TILE)), 2 * TILE](x, weight, out, m, k, n)
    return out


@functools.lru_cache(maxsize=256)
def encode(pointer, rows, cols, box_rows):
    return cu.cuTensorMapEncodeTiled(
        cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, pointer,
        [cu.cuuint64_t(cols), cu.cuuint64_t(rows)], [cu.cuuint64_t(2 * cols)],
        [cu.cuuint32_t(64), cu.cuuint32_t(box_rows)], [cu.cuuint32_t(1)] * 2,
        cu.CUtensorMapInterleave(0), cu.CUtensorMapSwizzle(3),
        cu.CUtensorMapL2promotion(PROMOTION), cu.CUtensorMapFloatOOBfill(0),
    )[1]


def tensor_map(tensor, box_rows):
    return encode(tensor.data_ptr(), tensor.shape[0], tensor.shape[1], box_rows)


class Kernel(nn.Module):
    def __init__(self):
        super().__init__()
        self.flags = None

    def fused(self, x, gate_weight, up_weight, down_weight):
        if self.flags is None:
            self.flags = torch.zeros(1536, dtype=torch.int32, device=x.device)
        hidden = torch.empty(2048, 5504, dtype=x.dtype, device=x.device)
        partials = torch.empty(28 * HELPERS, 128 * 256, dtype=torch.float32, device=x.device)
        out = torch.empty(2048, 2048, dtype=x.dtype, device=x.device)
        FAST.mlp[BLOCKS, 384, SHARED_BYTES](
            tensor_map(x, 128), tensor_map(gate_weight, 128), tensor_map(up_weight, 128),
            tensor_map(hidden, 128), tensor_map(down_weight, 128), tensor_map(out, 16),
            partials, self.flags,
        )
        return out

    def forward(self, x, gate_weight, up_weight, down_weight):
        x = x.contiguous()
        if (
            x.dtype == torch.float16
            and tuple(x.shape) == (2048, 2048)
            and len(gate_weight) == 5504
            and x.data_ptr() % 16 == 0
            and torch.cuda.get_device_properties(x.device).multi_processor_count >= BLOCKS
        ):
            return self.fused(x, gate_weight, up_weight, down_weight)
        gate, up = linear(x, gate_weight), linear(x, up_weight)
        MODULES[x.dtype].gating[-(-gate.numel() // 256), 256](gate, up, gate.numel())
        return linear(gate, down_weight)


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = Kernel()

    def forward(self, x, gate_weight, up_weight, down_weight):
        return self.kernel.forward(x.reshape(-1, x.shape[-1]), gate_weight.contiguous(), up_weight.contiguous(), down_weight.contiguous()).view(*x.shape[:-1], -1)
