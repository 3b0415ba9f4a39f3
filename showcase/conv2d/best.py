"""A persistent TF32 wgmma convolution over flattened pixels: 46 K steps, with warps for loads and stores."""

import torch
from cuda.bindings import driver as cu
from torch import nn

from evolve import native

FETCH_AHEAD = 2  # tune: 1, 2, 3, 5
STAGE_FROM = 6  # tune: 3, 5, 6, 8
BULK_OUT = 1  # tune: 0, 1
EVICT_STORES = 0  # tune: 0, 1
MAX_BLOCKS = 132  # tune: 131, 132

SHARED_BYTES = 228864

SOURCE = r"""
#include <cuda.h>

// A tile computes 192 positions and advances by 184, so that every filter can store whole sectors.
constexpr int AREA = 3025, TILES_PER_IMAGE = 17, ADVANCE = 184;
constexpr int ROW_PITCH = 228, SLOT_BYTES = 24704, SLOT_FLOATS = SLOT_BYTES / 4;
constexpr int STEP_BYTES = 3072, STAGE_PITCH = 196, CHUNK_FLOATS = 16 * STAGE_PITCH;
constexpr int RING_AT = 46 * STEP_BYTES;
constexpr int STAGE_AT = RING_AT + 2 * SLOT_BYTES;
constexpr int BIAS_AT = STAGE_AT + 3 * CHUNK_FLOATS * 4;
constexpr int FULL_AT = BIAS_AT + 384, EMPTY_AT = FULL_AT + 16;
constexpr int STAGED_AT = EMPTY_AT + 16, FREED_AT = STAGED_AT + 24, LATE_AT = FREED_AT + 24;
static_assert(LATE_AT + 8 <= 228864, "shared memory");

__device__ __forceinline__ void bar_init(unsigned bar, unsigned count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(bar), "r"(count) : "memory");
}

__device__ __forceinline__ void bar_wait(unsigned bar, unsigned parity) {
    unsigned done;
    int spins = 0;
    do {
        asm volatile(
            "{\n.reg .pred p;\nmbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\nselp.u32 %0, 1, 0, p;\n}\n"
            : "=r"(done) : "r"(bar), "r"(parity) : "memory");
        if (++spins > (1 << 22)) __trap();
    } while (!done);
}

__device__ __forceinline__ void bar_expect(unsigned bar, unsigned bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(bar), "r"(bytes) : "memory");
}

// One arrival for a whole warp.
__device__ __forceinline__ void warp_arrive(unsigned bar, int lane) {
    __syncwarp();
    asm volatile("{\n.reg .pred p;\nsetp.eq.s32 p, %1, 0;\n@p mbarrier.arrive.shared::cta.b64 _, [%0];\n}\n"
                 :: "r"(bar), "r"(lane) : "memory");
}

__device__ __forceinline__ void fetch_weights(unsigned base, const float* weight, int step, int steps, unsigned bar) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
        :: "r"(base + step * STEP_BYTES), "l"(weight + step * (STEP_BYTES / 4)), "r"(steps * STEP_BYTES), "r"(bar)
        : "memory");
}

__device__ __forceinline__ void bulk_store(float* to, unsigned from, int bytes) {
#if EVICT_STORES
    unsigned long long policy;
    asm volatile("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;"
                 :: "l"(to), "r"(from), "r"(bytes), "l"(policy) : "memory");
#else
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
                 :: "l"(to), "r"(from), "r"(bytes) : "memory");
#endif
}

// The n-th strip of this block: its input plane, its first row and its height.
__device__ __forceinline__ void locate(int n, int& plane, int& top, int& rows) {
    const int turn = n / 3, tile = blockIdx.x + turn * gridDim.x;
    const int image = tile / TILES_PER_IMAGE, start = (tile - image * TILES_PER_IMAGE) * ADVANCE;
    const int row = start / 56;
    plane = 3 * image + n - 3 * turn;
    top = 4 * row - 2;
    rows = start - 56 * row > 32 ? 27 : 23;
}

__device__ __forceinline__ void mma_step(float (&d)[48], const unsigned (&a)[4], unsigned desc, int step, int keep) {
    asm volatile(
        "{\n.reg .pred p;\n.reg .b32 dlo, dhi;\n.reg .b64 dsc;\n"
        "setp.ne.b32 p, %54, 0;\n"
        "add.u32 dlo, %52, %53;\n"
        "mov.b32 dhi, 16;\n"
        "mov.b64 dsc, {dlo, dhi};\n"
        "wgmma.mma_async.sync.aligned.m64n96k8.f32.tf32.tf32 {@REGS@}, {%48, %49, %50, %51}, dsc, p, 1, 1;\n}\n"
        : @OUTS@
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(desc), "r"(step * (STEP_BYTES / 16)), "r"(keep)
        : "memory");
}

__device__ __forceinline__ void pin(unsigned (&a)[4]) {
    asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]) :: "memory");
}

__device__ __forceinline__ void load_two(unsigned (&v)[8], int q, const unsigned* p) {
    const uint2 w = *reinterpret_cast<const uint2*>(p + 4 * q);
    v[2 * q] = w.x;
    v[2 * q + 1] = w.y;
}

// Hand 16 filters to store warp b, as [filter][true pixel], shifted to the output's alignment.
__device__ __forceinline__ void stage_chunk(const float (&v)[24], int b, unsigned parity, unsigned base,
                                            float* stage, int at0, int at1, bool both, int lane) {
    bar_wait(base + FREED_AT + 8 * b, parity);
    __syncwarp();
#pragma unroll
    for (int j = 0; j < 2; j++) {
        float* to = stage + b * CHUNK_FLOATS + 8 * j * STAGE_PITCH;
        to[at0] = v[8 * b + 4 * j];
        to[at1] = v[8 * b + 4 * j + 1];
        if (both) {
            to[at0 + 1] = v[8 * b + 4 * j + 2];
            to[at1 + 1] = v[8 * b + 4 * j + 3];
        }
    }
    warp_arrive(base + STAGED_AT + 8 * b, lane);
}

extern "C" __global__ void __launch_bounds__(512, 1) conv(const __grid_constant__ CUtensorMap low, const __grid_constant__ CUtensorMap tall, const float* x, const float* weight, const float* bias, float* out, int tiles) {
    extern __shared__ __align__(1024) unsigned char smem[];
    const unsigned base = (unsigned)__cvta_generic_to_shared(smem);
    unsigned* ring = reinterpret_cast<unsigned*>(smem + RING_AT);
    float* stage = reinterpret_cast<float*>(smem + STAGE_AT);
    float* shared_bias = reinterpret_cast<float*>(smem + BIAS_AT);
    const int tid = threadIdx.x, lane = tid & 31;
    const int warp = __shfl_sync(0xffffffffu, tid >> 5, 0);

    if (tid == 0) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            bar_init(base + FULL_AT + 8 * i, 1);
            bar_init(base + EMPTY_AT + 8 * i, 12);
        }
#pragma unroll
        for (int i = 0; i < 3; i++) {
            bar_init(base + STAGED_AT + 8 * i, 12);
            bar_init(base + FREED_AT + 8 * i, 1);
        }
        bar_init(base + LATE_AT, 1);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        asm volatile("fence.proxy.async;" ::: "memory");
    }
    __syncthreads();

    if (warp == 15) {
        // The loader.
        if (lane == 0) {
            const int total = 3 * ((tiles - (int)blockIdx.x + (int)gridDim.x - 1) / (int)gridDim.x);
            int fetched = 2;
#pragma unroll 1
            for (int n = 0; n < total; n++) {
                int plane, top, rows;
                locate(n, plane, top, rows);
                const int slot = n & 1;
                const unsigned full = base + FULL_AT + 8 * slot;
                const CUtensorMap* map = rows == 27 ? &tall : &low;
                if (n >= 2) bar_wait(base + EMPTY_AT + 8 * slot, ((n >> 1) & 1) ^ 1);
                bar_expect(full, rows * ROW_PITCH * 4 + (n < 2 ? 15 * STEP_BYTES : 0));
                asm volatile(
                    "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                    "[%0], [%1, {%3, %4, %5}], [%2];"
                    :: "r"(base + RING_AT + slot * SLOT_BYTES), "l"(map), "r"(full), "r"(-4), "r"(top), "r"(plane)
                    : "memory");
                if (n < 2) fetch_weights(base, weight, 15 * n, 15, full);
                if (n == 1) {
                    bar_expect(base + LATE_AT, 16 * STEP_BYTES);
                    fetch_weights(base, weight, 30, 16, base + LATE_AT);
                }
                if (n >= 1) {
#pragma unroll 1
                    for (; fetched <= n + FETCH_AHEAD && fetched < total; fetched++) {
                        locate(fetched, plane, top, rows);
                        const int lo = max(top, 0), hi = min(top + rows, 224);
                        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                                     :: "l"(x + (size_t)(plane * 224 + lo) * 224), "r"((hi - lo) * 896) : "memory");
                    }
                }
            }
        }
    } else if (warp >= 12) {
        // Each store warp empties one staging buffer, twice for each tile.
        const int b = warp - 12, r = lane & 15;
#pragma unroll 1
        for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
            const int image = tile / TILES_PER_IMAGE, band = tile - image * TILES_PER_IMAGE;
            const int start = band * ADVANCE, after = start + ADVANCE;
            const int p0 = start - start / 56, p1 = after - after / 56;
            const bool closing = band == TILES_PER_IMAGE - 1;
            // Filter f starts f floats past a sector boundary, modulo 8.
            const int lo = p0 + ((-(r + p0)) & 7);
            const int hi = closing ? AREA - ((r + AREA) & 7) : p1 + ((-(r + p1)) & 7);
            const int origin = b * CHUNK_FLOATS + r * STAGE_PITCH + ((r + p0) & 3) - p0;
#pragma unroll 1
            for (int part = 0; part < 2; part++) {
                float* chunk = out + (size_t)(image * 96 + 48 * part + 16 * b) * AREA;
                float* to = chunk + r * AREA;
                bar_wait(base + STAGED_AT + 8 * b, part);
                __syncwarp();
#if BULK_OUT
                asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
                if (lane < 16) bulk_store(to + lo, base + STAGE_AT + (origin + lo) * 4, (hi - lo) * 4);
                asm volatile("cp.async.bulk.commit_group;" ::: "memory");
                __syncwarp();
#else
#pragma unroll 4
                for (int i = 0; i < 8; i++) {
                    // Half a warp for each filter.
                    const int row = 2 * i + (lane >> 4);
                    const int row_lo = __shfl_sync(0xffffffffu, lo, row);
                    const int row_hi = __shfl_sync(0xffffffffu, hi, row);
                    const int row_origin = __shfl_sync(0xffffffffu, origin, row);
                    float4 v[3];
#pragma unroll
                    for (int m = 0; m < 3; m++) {
                        const int p = row_lo + 64 * m + 4 * r;
                        v[m] = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
                        if (p < row_hi) v[m] = *reinterpret_cast<const float4*>(stage + (row_origin + p));
                    }
#pragma unroll
                    for (int m = 0; m < 3; m++) {
                        const int p = row_lo + 64 * m + 4 * r;
                        float4* where = reinterpret_cast<float4*>(chunk + (row * AREA + p));
#if EVICT_STORES
                        if (p < row_hi) __stcs(where, v[m]);
#else
                        if (p < row_hi) *where = v[m];
#endif
                    }
                }
#endif
                // Only the two ends of a plane have partial sectors.
                if (band == 0 || closing) {
                    const int from = closing ? hi : 0, until = closing ? AREA : lo;
#pragma unroll
                    for (int m = 0; m < 4; m++) {
                        const int p = from + 2 * m + (lane >> 4);
                        if (p < until) to[p] = stage[origin + p];
                    }
                }
#if BULK_OUT
                asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
#endif
                warp_arrive(base + FREED_AT + 8 * b, lane);
            }
        }
    } else {
        if (tid < 96) {
            // Within each eight columns, column 2t + e holds filter 4 (t >> 1) + 2e + (t & 1).
            shared_bias[tid] = bias[(tid & ~3) + 2 * (tid & 1) + ((tid >> 1) & 1)];
        } else if (tid < 112) {
            // A row's right padding is the next row's left padding; a strip's last row needs its own.
            const int i = tid - 96;
            ring[(i >> 3) * SLOT_FLOATS + ((i & 4) ? 27 : 23) * ROW_PITCH + (i & 3)] = 0u;
        }
        __syncwarp();
        asm volatile("bar.sync 1, 384;" ::: "memory");

        const int t = lane & 3;
        const bool odd = (t & 1) != 0;
        const int spot = 16 * warp + 2 * (lane >> 2);
        const unsigned desc = ((base >> 4) & 0x3FFFu) | (8u << 16);

        float acc[48], saved[24];
#pragma unroll
        for (int i = 0; i < 48; i++) acc[i] = 0.0f;
#pragma unroll
        for (int i = 0; i < 24; i++) saved[i] = 0.0f;
        int at0 = 0, at1 = 0, n = 0;
        bool both = false;

#pragma unroll 1
        for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x, n += 3) {
            int window;
            {
                const int place = (tile % TILES_PER_IMAGE) * ADVANCE % 56 + spot;
                const int down = place / 56;
                window = 4 * down * ROW_PITCH + 4 * (place - 56 * down) + 2;
            }
            unsigned frag[2][3][4], extra[8], carry0 = 0, carry1 = 0;
#pragma unroll
            for (int i = 0; i < 48; i++) asm volatile("" : "+f"(acc[i]) :: "memory");

#pragma unroll
            for (int c = 0; c < 3; c++) {
                const int slot = (n + c) & 1;
                if (c == 2 && n == 0) bar_wait(base + LATE_AT, 0);
                bar_wait(base + FULL_AT + 8 * slot, ((n + c) >> 1) & 1);
                __syncwarp();
                const unsigned* corner = ring + slot * SLOT_FLOATS + window;
                const unsigned* pairs = corner + (t >> 1) * ROW_PITCH + 2 * (t & 1);
                const unsigned* last_row = corner + 10 * ROW_PITCH + 2 * (t >> 1);

#pragma unroll
                for (int j = 0; j < 5; j++) {
                    const int g = 5 * c + j, b = g & 1;

                    // Two kernel rows for two adjacent pixels. The last kernel row fills their twelfth taps.
                    unsigned raw[8];
#pragma unroll
                    for (int q = 0; q < 4; q++) load_two(raw, q, pairs + 2 * j * ROW_PITCH);
                    if (j == 0) load_two(extra, 0, last_row);
                    if ((j & 1) == 0) load_two(extra, j / 2 + 1, last_row);

                    // The tensor cores truncate, so adding half a unit rounds to nearest. The two pixels break
                    // ties differently, which gives every fragment register a value of its own.
#pragma unroll
                    for (int s = 0; s < 3; s++) {
                        frag[b][s][0] = raw[2 * s] + 0x1000u;
                        frag[b][s][1] = raw[2 * s + 2] + 0xFFFu;
                        frag[b][s][2] = ((s == 2 && odd) ? extra[j] : raw[2 * s + 1]) + 0x1000u;
                        frag[b][s][3] = ((s == 2 && odd) ? extra[j + 2] : raw[2 * s + 3]) + 0xFFFu;
                    }
#pragma unroll
                    for (int s = 0; s < 3; s++) pin(frag[b][s]);
                    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
                    for (int s = 0; s < 3; s++) mma_step(acc, frag[b][s], desc, 3 * g + s, g + s != 0 ? 1 : 0);
                    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");

                    if (j == 4) {
                        // Tap (10, 9) is left over in each channel.
                        if (c == 0) {
                            carry0 = extra[5];
                            carry1 = extra[7];
                        } else if (c == 1) {
                            carry0 = odd ? extra[5] : carry0;
                            carry1 = odd ? extra[7] : carry1;
                        }
                        warp_arrive(base + EMPTY_AT + 8 * slot, lane);
                    }

                    // The second half of the previous tile goes out.
#pragma unroll
                    for (int k = 0; k < 3; k++) {
                        if (g == STAGE_FROM + k) {
                            if (n > 0) stage_chunk(saved, k, 0, base, stage, at0, at1, both, lane);
                            __syncwarp();
                        }
                    }
                    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
                }
            }

            frag[1][0][0] = carry0 + 0x1000u;
            frag[1][0][1] = carry1 + 0xFFFu;
            frag[1][0][2] = extra[5] + 0x1000u;
            frag[1][0][3] = extra[7] + 0xFFFu;
            pin(frag[1][0]);
            asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
            mma_step(acc, frag[1][0], desc, 45, 1);
            asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");

            {
                const int start = (tile % TILES_PER_IMAGE) * ADVANCE, row = start / 56;
                const int place = start - 56 * row + spot, down = place / 56;
                const int f = 4 * (t >> 1) + (t & 1), p0 = start - row;
                at0 = f * STAGE_PITCH + ((f + p0) & 3) + spot - down;
                at1 = (f + 2) * STAGE_PITCH + ((f + 2 + p0) & 3) + spot - down;
                both = place - 56 * down != 54;
            }

            asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
            for (int i = 0; i < 48; i++) asm volatile("" : "+f"(acc[i]) :: "memory");

            // The first 48 filters are staged now, and the rest wait in registers.
#pragma unroll
            for (int part = 0; part < 2; part++) {
#pragma unroll
                for (int j = 0; j < 6; j++) {
                    const float2 v = *reinterpret_cast<const float2*>(shared_bias + 48 * part + 8 * j + 2 * t);
                    saved[4 * j] = acc[24 * part + 4 * j] + v.x;
                    saved[4 * j + 1] = acc[24 * part + 4 * j + 1] + v.y;
                    saved[4 * j + 2] = acc[24 * part + 4 * j + 2] + v.x;
                    saved[4 * j + 3] = acc[24 * part + 4 * j + 3] + v.y;
                }
                if (part == 0) {
#pragma unroll
                    for (int k = 0; k < 3; k++) stage_chunk(saved, k, 1, base, stage, at0, at1, both, lane);
                }
            }
#pragma unroll
            for (int i = 0; i < 24; i++) asm volatile("" : "+f"(saved[i]) :: "memory");
        }

#pragma unroll
        for (int k = 0; k < 3; k++) stage_chunk(saved, k, 0, base, stage, at0, at1, both, lane);
    }
}
"""
SOURCE = SOURCE.replace("@REGS@", ", ".join(f"%{i}" for i in range(48)))
SOURCE = SOURCE.replace("@OUTS@", ", ".join(f'"+f"(d[{i}])' for i in range(48)))
module = native.cuda(
    SOURCE, FETCH_AHEAD=FETCH_AHEAD, STAGE_FROM=STAGE_FROM, BULK_OUT=BULK_OUT, EVICT_STORES=EVICT_STORES
)


def pack(weight):
    """TF32 weights as 46 steps of K-major core matrices, in the order in which the kernel reads taps."""
    zero = 363
    device = weight.device

    def tap(channel, row, col):
        return (channel * 11 + row) * 11 + col

    order = []
    for c in range(3):
        for j in range(5):
            for s in range(3):
                for e in range(2):
                    for t in range(4):
                        col = 4 * s + 2 * (t & 1) + e
                        if col < 11:
                            order.append(tap(c, 2 * j + (t >> 1), col))
                        else:
                            order.append(tap(c, 10, 4 * (j >> 1) + (j & 1) + 2 * (t >> 1)))
    order += [tap(0, 10, 9), tap(1, 10, 9), zero, zero, tap(2, 10, 9), zero, zero, zero]
    filters = [(n & ~3) + 2 * (n & 1) + ((n >> 1) & 1) for n in range(96)]

    flat = torch.zeros(96, 364, dtype=torch.float32, device=device)
    flat[:, :363] = weight.detach().reshape(96, 363)
    packed = flat[torch.tensor(filters, device=device)][:, torch.tensor(order, device=device)]
    packed = packed.reshape(12, 8, 46, 2, 4).permute(2, 0, 3, 1, 4).contiguous()
    return ((packed.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


def strip_map(x, rows):
    return cu.cuTensorMapEncodeTiled(
        cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 3, x.data_ptr(),
        [cu.cuuint64_t(n) for n in (224, 224, 3 * len(x))], [cu.cuuint64_t(n) for n in (224 * 4, 224 * 224 * 4)],
        [cu.cuuint32_t(n) for n in (228, rows, 1)], [cu.cuuint32_t(1)] * 3,
        cu.CUtensorMapInterleave(0), cu.CUtensorMapSwizzle(0),
        cu.CUtensorMapL2promotion(2), cu.CUtensorMapFloatOOBfill(0),
    )[1]


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 96, kernel_size=11, stride=4, padding=2)
        self.packed = None
        self.packed_key = None

    def forward(self, x):
        x, weight = x.contiguous(), self.conv.weight
        key = (weight.data_ptr(), 0 if weight.is_inference() else weight._version)
        if key != self.packed_key:
            self.packed, self.packed_key = pack(weight), key
        out = torch.empty(len(x), 96, 55, 55, dtype=x.dtype, device=x.device)
        tiles = 17 * len(x)
        grid = (min(tiles, MAX_BLOCKS), 1, 1)
        low, tall = strip_map(x, 23), strip_map(x, 27)
        module.conv[grid, 512, SHARED_BYTES](low, tall, x, self.packed, self.conv.bias, out, tiles)
        return out
