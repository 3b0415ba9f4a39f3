"""A warp-specialized FP16 wgmma convolution: one producer fills a ring, three consumers multiply and pool."""

import torch
from torch import nn

from evolve import native

RAW_DEPTH = 2  # tune: 2, 3
COALESCE = 1  # tune: 0, 1
EARLY_LOAD = 0  # tune: 0, 1

FIXED_BYTES = 90112 + COALESCE * 10752 + RAW_DEPTH * 21504
RING_SLOTS = min(8, (227 * 1024 - FIXED_BYTES) // 11520)
SHARED = FIXED_BYTES + RING_SLOTS * 11520

ACC_NAMES = ", ".join(f"%{i}" for i in range(48))
ACC_OPERANDS = ", ".join(f'"+f"(d[{i}])' for i in range(48))

SOURCE = r"""
#include <cuda_fp16.h>

constexpr int SIDE = 224, PLANE = SIDE * SIDE;
constexpr int ROW_BYTES = 480, CHUNK_BYTES = 12 * ROW_BYTES, SLOT_BYTES = 2 * CHUNK_BYTES;
constexpr int RAW_ROW = SIDE * 4, RAW_CHANNEL = 8 * RAW_ROW, RAW_BYTES = 3 * RAW_CHANNEL;
constexpr int WEIGHT_BYTES = 76800, PARAM_BYTES = 768;
constexpr int CARRY_AT = WEIGHT_BYTES + PARAM_BYTES, LANDED_AT = CARRY_AT + 12288;
constexpr int DONE_AT = LANDED_AT + 32, SCALES_AT = LANDED_AT + 96, PEAKS_AT = LANDED_AT + 128;
constexpr int POOL_AT = LANDED_AT + 256, RAW_AT = POOL_AT + COALESCE * 10752;
constexpr int RING_AT = RAW_AT + RAW_DEPTH * RAW_BYTES;
constexpr int BAR_PEAK = 1, BAR_TOKEN = 2, BAR_FULL = 5, BAR_WEIGHTS = 14, BAR_POOL = 15;

__device__ __forceinline__ void mma_step(float (&d)[48], const uint4& a, unsigned desc, unsigned step) {
    asm volatile(
        "{\n.reg .pred p;\n.reg .b32 dlo, dhi;\n.reg .b64 dd;\n"
        "setp.ne.b32 p, %54, 0;\n"
        "add.u32 dlo, %52, %53;\n"
        "mov.b32 dhi, 8;\n"
        "mov.b64 dd, {dlo, dhi};\n"
        "wgmma.mma_async.sync.aligned.m64n96k16.f32.f16.f16 {ACC_NAMES}, {%48, %49, %50, %51}, dd, p, 1, 1, 0;\n}\n"
        : ACC_OPERANDS
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(desc), "r"(step * 192u), "r"(1));
}

__device__ __forceinline__ uint4 shared128(unsigned address) {
    uint4 v;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(address) : "memory");
    return v;
}

__device__ __forceinline__ unsigned shared32(unsigned address) {
    unsigned v;
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(v) : "r"(address) : "memory");
    return v;
}

// A copy into a register of its own, made before the wgmma fence.
__device__ __forceinline__ unsigned own_copy(unsigned value, int zero) {
    unsigned v;
    asm volatile("xor.b32 %0, %1, %2;" : "=r"(v) : "r"(value), "r"(zero));
    return v;
}

__device__ __forceinline__ void named_sync(int id, int threads) {
    asm volatile("bar.sync %0, %1;" :: "r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ void named_arrive(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" :: "r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ void mbar_arrive(unsigned address) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(address) : "memory");
}

__device__ __forceinline__ void mbar_wait(unsigned address, unsigned parity) {
    int tries = 0;
#pragma unroll 1
    while (true) {
        unsigned ready;
        asm volatile("{\n.reg .pred p;\nmbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
                     "selp.u32 %0, 1, 0, p;\n}\n"
                     : "=r"(ready) : "r"(address), "r"(parity) : "memory");
        if (ready) break;
        if (++tries > (1 << 22)) __trap();
    }
}

// Waits until the task that ends with the block's piece n has read its input.
__device__ __forceinline__ void wait_done(unsigned base, unsigned n) {
    mbar_wait(base + DONE_AT + 8 * (n % RING_SLOTS), (n / RING_SLOTS) & 1);
}

// Piece j of an image, from -1 to 27, is input rows 8j+2 to 8j+9. Its flat index is 29 * image + j + 1.
// Pooled row p takes conv rows 2p+1 and 2p+2 from pieces p and p+1, and row 2p from the task before it.
__device__ __forceinline__ void fetch_piece(const float* x, unsigned base, int f, int slot, bool opening) {
    const int image = f / 29, top = 8 * (f - image * 29 - 1) + 2;
    const int low = max(opening ? top + 4 : top, 0), high = min(top + 8, SIDE);
    const unsigned bytes = (high - low) * RAW_ROW, landed = base + LANDED_AT + 8 * slot;
    const unsigned to = base + RAW_AT + slot * RAW_BYTES + (low - top) * RAW_ROW;
    const float* from = x + (size_t)image * (3 * PLANE) + low * SIDE;
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(landed), "r"(3 * bytes) : "memory");
#pragma unroll
    for (int c = 0; c < 3; c++)
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     :: "r"(to + c * RAW_CHANNEL), "l"(from + c * PLANE), "r"(bytes), "r"(landed) : "memory");
}

__device__ __forceinline__ uint4 last_fragment(unsigned at0, unsigned at1) {
    uint4 u;
    u.x = shared32(at0);
    u.y = shared32(at1);
    u.z = shared32(at0 + 8);
    u.w = shared32(at1 + 8);
    return u;
}

__device__ __forceinline__ float across(float a, float b) {
    return fmaxf(fmaxf(a, b), __shfl_down_sync(0xffffffffu, a, 4));
}

// The even conv row of a task and, if BOTH, the odd row above it, each pooled horizontally.
template <bool BOTH>
__device__ __forceinline__ void conv_rows(float (&even)[24], float (&odd)[24], unsigned early, unsigned late,
                                          unsigned last0, unsigned last1, unsigned desc, int zero) {
    float e[48], o[48];
#pragma unroll
    for (int i = 0; i < 48; i++) {
        e[i] = 0.f;
        asm volatile("" : "+f"(e[i]) :: "memory");
        o[i] = 0.f;
        if (BOTH) asm volatile("" : "+f"(o[i]) :: "memory");
    }
    {
        const uint4 for_even = last_fragment(last0 + CHUNK_BYTES, last1 + CHUNK_BYTES);
        uint4 for_odd = for_even;
        if (BOTH) for_odd = last_fragment(last0, last1);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        mma_step(e, for_even, desc, 24);
        if (BOTH) mma_step(o, for_odd, desc, 24);
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }
    constexpr int FROM = BOTH ? 0 : 3;
#pragma unroll
    for (int q = FROM; q < 11; q++) {
        // These fragments load while the group before them runs.
        if (!EARLY_LOAD && q > FROM) asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
        const unsigned address = (q < 6 ? early : late) + (q % 6) * 4 * ROW_BYTES;
        uint4 u = shared128(address), v = shared128(address + 16), middle;
        if (EARLY_LOAD && q > FROM) asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
        middle.x = own_copy(u.y, zero);
        middle.y = own_copy(v.x, zero);
        middle.z = own_copy(u.w, zero);
        middle.w = own_copy(v.z, zero);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        if (BOTH && q < 8) {
            mma_step(o, u, desc, 3 * q);
            mma_step(o, middle, desc, 3 * q + 1);
            mma_step(o, v, desc, 3 * q + 2);
        }
        if (q >= 3) {
            mma_step(e, u, desc, 3 * q - 9);
            mma_step(e, middle, desc, 3 * q - 8);
            mma_step(e, v, desc, 3 * q - 7);
        }
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (int i = 0; i < 48; i++) {
        asm volatile("" : "+f"(e[i]) :: "memory");
        if (BOTH) asm volatile("" : "+f"(o[i]) :: "memory");
    }
#pragma unroll
    for (int i = 0; i < 24; i++) {
        const int at = 4 * (i >> 1) + (i & 1);
        even[i] = across(e[at], e[at + 2]);
        if (BOTH) odd[i] = across(o[at], o[at + 2]);
        else odd[i] = 0.f;
    }
}

extern "C" __global__ void __launch_bounds__(512, 1) fused(const float* x, const half* weight, const float* params, float* out, int total, int zero) {
    extern __shared__ __align__(128) unsigned char smem[];
    const unsigned base = (unsigned)__cvta_generic_to_shared(smem);
    const int group = __shfl_sync(0xffffffffu, (int)(threadIdx.x >> 7), 0);
    const int tid = threadIdx.x & 127, warp = tid >> 5, lane = tid & 31;
    const int start = (int)(blockIdx.x * (unsigned)total / gridDim.x);
    const int finish = (int)((blockIdx.x + 1) * (unsigned)total / gridDim.x);
    const int f0 = start + 2 * (start / 27), f1 = finish + 1 + 2 * ((finish - 1) / 27);
    float* scales = reinterpret_cast<float*>(smem + SCALES_AT);

    if (threadIdx.x == 384) {
#pragma unroll
        for (int i = 0; i < RAW_DEPTH; i++)
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(base + LANDED_AT + 8 * i) : "memory");
#pragma unroll
        for (int i = 0; i < RING_SLOTS; i++)
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 4;" :: "r"(base + DONE_AT + 8 * i) : "memory");
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        asm volatile("fence.proxy.async;" ::: "memory");
        // Every block has at least three pieces.
#pragma unroll
        for (int i = 0; i < RAW_DEPTH; i++) fetch_piece(x, base, f0 + i, i, i == 0);
    }
    __syncthreads();

    if (group == 3) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 80;");
        // The two middle words of every 16 bytes are swapped, so that 16 bytes are one A fragment.
        const int word = tid >= 119 ? 0 : tid + 1;
        unsigned char* stage = smem + RING_AT + 4 * ((word & ~3) | ((word & 1) << 1) | ((word >> 1) & 1));
        int exponent = 13, full = 0;

#pragma unroll 1
        for (int f = f0; f <= f1; f++) {
            const unsigned n = f - f0, raw = n % RAW_DEPTH, slot = n % RING_SLOTS;
            const int j = f % 29 - 1;
            const bool first = n == 0 || j < 0;
            const bool top = tid < 112 && !first, middle = tid < 112 && j >= 0, bottom = tid < 112 && j < 27;

            mbar_wait(base + LANDED_AT + 8 * raw, (n / RAW_DEPTH) & 1);
            const unsigned char* from = smem + RAW_AT + raw * RAW_BYTES + 8 * tid;
            float2 v[24];
#pragma unroll
            for (int i = 0; i < 24; i++) {
                v[i] = make_float2(0.f, 0.f);
                if (i < 12 ? top : i < 18 ? middle : bottom)
                    v[i] = *reinterpret_cast<const float2*>(from + (i / 3) * RAW_ROW + (i % 3) * RAW_CHANNEL);
            }
            float m0 = 0.f, m1 = 0.f;
#pragma unroll
            for (int i = 0; i < 24; i++) {
                m0 = fmaxf(m0, fabsf(v[i].x));
                m1 = fmaxf(m1, fabsf(v[i].y));
            }
            const unsigned bits = __reduce_max_sync(0xffffffffu, __float_as_uint(fmaxf(m0, m1)));
            unsigned* peaks = reinterpret_cast<unsigned*>(smem + PEAKS_AT) + 4 * (n & 1);
            if (lane == 0) peaks[warp] = bits;
            __syncwarp();
            named_sync(BAR_PEAK, 128);
            if (tid == 0 && f + RAW_DEPTH <= f1) fetch_piece(x, base, f + RAW_DEPTH, raw, false);
            __syncwarp();
            const uint4 m = *reinterpret_cast<const uint4*>(peaks);
            const int seen = (int)(max(max(m.x, m.y), max(m.z, m.w)) >> 23);

            // The slot's old piece served two tasks. The earlier one was awaited a step ago.
            if (n >= RING_SLOTS - 1) wait_done(base, n - (RING_SLOTS - 1));

            if (first) {
                exponent = max(seen, 13);
            } else if (seen > exponent + 2) {
                // The maximum outgrew the headroom: bring the overlap to the new scale once it is free.
                wait_done(base, n - 1);
                const float factor = __int_as_float(max(127 + exponent - seen, 0) << 23);
                exponent = seen;
                if (tid < 120) {
                    unsigned char* before = stage + ((n - 1) % RING_SLOTS) * SLOT_BYTES;
#pragma unroll 2
                    for (int i = 0; i < 24; i++) {
                        __half2* p = reinterpret_cast<__half2*>(before + i * ROW_BYTES);
                        const float2 old = __half22float2(*p);
                        *p = __floats2half2_rn(old.x * factor, old.y * factor);
                    }
                }
            }

            const float scale = __int_as_float((266 - exponent) << 23);
            if (tid < 120) {
                unsigned char* to = stage + slot * SLOT_BYTES;
#pragma unroll
                for (int i = 0; i < 24; i++)
                    *reinterpret_cast<__half2*>(to + i * ROW_BYTES) = __floats2half2_rn(v[i].x * scale, v[i].y * scale);
            }
            if (tid == 0) scales[slot] = __int_as_float((exponent - 12) << 23);
            __syncwarp();
            if (first) {
                // No task ends with this piece.
                if (lane == 0) mbar_arrive(base + DONE_AT + 8 * slot);
            } else {
                named_arrive(BAR_FULL + full, 256);
                full = full == 8 ? 0 : full + 1;
            }
            __syncwarp();
        }
    } else {
        for (int i = threadIdx.x; i < WEIGHT_BYTES / 16; i += 384)
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                         :: "r"(base + i * 16), "l"(weight + i * 8) : "memory");
        if (threadIdx.x < PARAM_BYTES / 16)
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                         :: "r"(base + WEIGHT_BYTES + threadIdx.x * 16), "l"(params + threadIdx.x * 4) : "memory");
        __syncwarp();
        asm volatile("setmaxnreg.inc.sync.aligned.u32 144;");
        asm volatile("cp.async.wait_all;" ::: "memory");
        asm volatile("fence.proxy.async;" ::: "memory");
        named_sync(BAR_WEIGHTS, 384);

        const int g = lane >> 2, t = lane & 3;
        const int pixel = 14 * warp + 2 * g, quad = pixel + min(t, 2);
        const unsigned a_main = base + RING_AT + t * ROW_BYTES + pixel * 8;
        const unsigned a_last0 = base + RING_AT + 8 * ROW_BYTES + (quad >> 1) * 16 + (quad & 1) * 4;
        const unsigned a_last1 = base + RING_AT + 8 * ROW_BYTES + ((quad + 1) >> 1) * 16 + ((quad + 1) & 1) * 4;
        const unsigned desc = ((base & 0x3FFFFu) >> 4) | (96u << 16);

        // Tasks are numbered 28 to an image, and the three warpgroups take them in turn.
        const int task0 = start + start / 27, task1 = finish + (finish - 1) / 27;
        int full = group;
#pragma unroll 1
        for (int task = task0 + group; task <= task1; task += 3) {
            const int image = task / 28, j = task - image * 28;
            const unsigned n = task + image + 1 - f0, slot = n % RING_SLOTS;
            const unsigned late = slot * SLOT_BYTES, early = (slot == 0 ? RING_SLOTS - 1 : slot - 1) * SLOT_BYTES;
            const bool seed = task == task0 || j == 0;

            named_sync(BAR_FULL + full, 256);
            full = full >= 6 ? full - 6 : full + 3;

            float even[24], odd[24];
            if (seed)
                conv_rows<false>(even, odd, a_main + early, a_main + late, a_last0 + late, a_last1 + late, desc, zero);
            else
                conv_rows<true>(even, odd, a_main + early, a_main + late, a_last0 + late, a_last1 + late, desc, zero);

            const float unscale = *reinterpret_cast<const volatile float*>(scales + slot);
            __syncwarp();
            if (lane == 0) mbar_arrive(base + DONE_AT + 8 * slot);
            __syncwarp();

            const float4* pairs = reinterpret_cast<const float4*>(smem + WEIGHT_BYTES) + t;
#pragma unroll
            for (int c = 0; c < 12; c++) {
                const float4 p = pairs[4 * c];
                even[2 * c] = fmaxf(fmaf(even[2 * c] * p.x, unscale, p.y), 0.f);
                even[2 * c + 1] = fmaxf(fmaf(even[2 * c + 1] * p.z, unscale, p.w), 0.f);
                odd[2 * c] = fmaxf(fmaf(odd[2 * c] * p.x, unscale, p.y), even[2 * c]);
                odd[2 * c + 1] = fmaxf(fmaf(odd[2 * c + 1] * p.z, unscale, p.w), even[2 * c + 1]);
            }

            // The holder of the token swaps its even row for that of the task before.
            if (task != task0) named_sync(BAR_TOKEN + group, 256);
            float4* carry = reinterpret_cast<float4*>(smem + CARRY_AT) + tid;
            if (!seed) {
#pragma unroll
                for (int i = 0; i < 6; i++) {
                    const float4 above = carry[128 * i];
                    odd[4 * i] = fmaxf(odd[4 * i], above.x);
                    odd[4 * i + 1] = fmaxf(odd[4 * i + 1], above.y);
                    odd[4 * i + 2] = fmaxf(odd[4 * i + 2], above.z);
                    odd[4 * i + 3] = fmaxf(odd[4 * i + 3], above.w);
                }
            }
#pragma unroll
            for (int i = 0; i < 6; i++)
                carry[128 * i] = make_float4(even[4 * i], even[4 * i + 1], even[4 * i + 2], even[4 * i + 3]);

#if COALESCE
            if (!seed) {
                float* pool = reinterpret_cast<float*>(smem + POOL_AT);
                if (g < 7) {
                    float* to = pool + 2 * t * 28 + 7 * warp + g;
#pragma unroll
                    for (int i = 0; i < 24; i++) to[(8 * (i >> 1) + (i & 1)) * 28] = odd[i];
                }
                __syncwarp();
                named_sync(BAR_POOL, 128);
                const float* from = pool + warp * 24 * 28 + min(lane, 27);
#pragma unroll
                for (int i = 0; i < 24; i++) odd[i] = from[i * 28];
            }
#endif
            if (task != task1) named_arrive(BAR_TOKEN + (group == 2 ? 0 : group + 1), 256);

#if COALESCE
            if (!seed && lane < 27) {
                float* to = out + (size_t)(image * 96 + warp * 24) * 729 + (j - 1) * 27 + lane;
#pragma unroll
                for (int i = 0; i < 24; i++) to[i * 729] = odd[i];
            }
#else
            if (!seed && g < 7 && 7 * warp + g < 27) {
                float* to = out + (size_t)(image * 96 + 2 * t) * 729 + (j - 1) * 27 + 7 * warp + g;
#pragma unroll
                for (int i = 0; i < 24; i++) to[(8 * (i >> 1) + (i & 1)) * 729] = odd[i];
            }
#endif
            __syncwarp();
        }
    }
}
""".replace("ACC_NAMES", ACC_NAMES).replace("ACC_OPERANDS", ACC_OPERANDS)
module = native.cuda(SOURCE, RAW_DEPTH=RAW_DEPTH, COALESCE=COALESCE, EARLY_LOAD=EARLY_LOAD, RING_SLOTS=RING_SLOTS)


def power_of_two(exponent):
    return ((exponent + 127) * (1 << 23)).to(torch.int32).view(torch.float32)


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 96, kernel_size=11, stride=4, padding=2)
        self.packed = None

    def pack(self):
        w = self.conv.weight.detach().float()
        shift = (15 - torch.frexp(w.abs().amax(dim=(1, 2, 3)))[1]).clamp(-126, 126)
        w = w * power_of_two(shift).view(96, 1, 1, 1)
        # Run 3 * kernel row + channel has 12 taps. Four runs make three K steps, and the last run one.
        w = nn.functional.pad(w.permute(0, 2, 1, 3).reshape(96, 33, 11), (0, 1))
        main = w[:, :32].reshape(96, 8, 4, 3, 2, 2).permute(1, 3, 4, 0, 2, 5).reshape(-1)
        last = nn.functional.pad(w[:, 32], (0, 4)).reshape(96, 4, 2, 2).permute(2, 0, 1, 3).reshape(-1)
        weight = torch.cat([main, last]).half().contiguous()
        params = torch.stack([power_of_two(-shift), self.conv.bias.detach().float()], dim=1).contiguous()
        sms = torch.cuda.get_device_properties(weight.device).multi_processor_count
        self.packed = (weight, params, sms)

    def forward(self, x):
        if self.packed is None:
            self.pack()
        weight, params, sms = self.packed
        x = x.contiguous()
        out = torch.empty(len(x), 96, 27, 27, dtype=x.dtype, device=x.device)
        total = len(x) * 27
        module.fused[min(sms, total), 512, SHARED](x, weight, params, out, total, 0)
        return out
