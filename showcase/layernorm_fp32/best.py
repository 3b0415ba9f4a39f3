"""A persistent pipeline: statistics warps hand three quarters of x to the apply warps through shared memory."""

import torch
from torch import nn

from evolve import native

APPLY_REGS = 184  # tune: 176, 184, 192
EARLY_LOADS = 4  # tune: 0, 4, 8
PREFETCH_KB = 32  # tune: 0, 16, 32
PREFETCH_HINT = 1  # tune: 0, 1, 2
FIRST_READ = 2  # tune: 1, 2
STORE_HINT = 0  # tune: 0, 1

BLOCKS = 128
COLS = BLOCKS * 32768

SOURCE = r"""
typedef unsigned long long word;

constexpr int kBlocks = 128;
constexpr int kTile = 2048;                // float4s of a quarter for each block
constexpr int kQuarter = kBlocks * kTile;  // float4s
constexpr int kSample = 4 * kQuarter;
constexpr double kCount = 16.0 * kTile;    // floats of a sample for each block
constexpr word kEmpty = ~0ull;

// Where a thread's i-th float4 of a sample lies, relative to its first.
__device__ __forceinline__ constexpr int place(int i) { return (i >> 3) * kQuarter + (i & 7) * 32; }

// 0: evict first, 1: normal, 2: evict last
template <int kind> __device__ __forceinline__ word make_policy() {
    word policy;
    if (kind == 0) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    else if (kind == 1) asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    else asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

__device__ __forceinline__ float4 load_hinted(const float4* p, word policy) {
    float4 v;
    asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.f32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "l"(p), "l"(policy));
    return v;
}

__device__ __forceinline__ void store_hinted(float4* p, float4 v, word policy) {
    asm volatile("st.global.L2::cache_hint.v4.f32 [%0], {%1, %2, %3, %4}, %5;"
                 :: "l"(p), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "l"(policy));
}

__device__ __forceinline__ void store_words(word* p, word a, word b) {
    asm volatile("st.relaxed.gpu.global.v2.u64 [%0], {%1, %2};" :: "l"(p), "l"(a), "l"(b) : "memory");
}

__device__ __forceinline__ word encode(double value) {
    const word bits = (word)__double_as_longlong(value);
    return bits == kEmpty ? 0x7ff8000000000000ull : bits;
}

__device__ __forceinline__ void wait_for(volatile int* flag, int needed) {
    #pragma unroll 1
    for (int spin = 0; *flag < needed; ++spin) {
        if (spin > (1 << 24)) __trap();
        __nanosleep(32);
    }
    __syncwarp();
    asm volatile("" ::: "memory");
}

// Follows the warp's earlier accesses to shared memory.
__device__ __forceinline__ void announce(volatile int* flag, int value, int lane) {
    asm volatile("" ::: "memory");
    __syncwarp();
    if (lane == 0) *flag = value;
    __syncwarp();
}

__device__ __forceinline__ double warp_sum(double value) {
    #pragma unroll
    for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(0xffffffffu, value, step);
    return value;
}

__device__ __forceinline__ float4 normalise(float4 v, float4 r, float4 w, float4 b) {
    float4 y;
    y.x = fmaf(fmaf(v.x - r.x, r.y, r.z), w.x, b.x);
    y.y = fmaf(fmaf(v.y - r.x, r.y, r.z), w.y, b.y);
    y.z = fmaf(fmaf(v.z - r.x, r.y, r.z), w.z, b.z);
    y.w = fmaf(fmaf(v.w - r.x, r.y, r.z), w.w, b.w);
    return y;
}

// state: one parity for each block, then two buffers of [batch][kBlocks][2] words.
// A call uses one buffer and empties the other for the next call.
extern "C" __global__ void __launch_bounds__(512, 1) pipeline(const float* x, const float* weight, const float* bias, float* out, int* state, int batch) {
    extern __shared__ __align__(16) float4 storage[];  // 128 KB of weights, then the ring's three slots
    __shared__ double2 exchange[2][8];
    __shared__ float4 result[2];
    __shared__ volatile int filled[8];    // slots written by each statistics warp
    __shared__ volatile int consumed[8];  // slots read by each apply warp
    __shared__ volatile int parity;

    const int tid = threadIdx.x & 255, lane = tid & 31, warp = tid >> 5;
    const int first = blockIdx.x * kTile + warp * 256 + lane;
    float4* own = storage + tid;
    float4* ring = own + 4 * kTile;
    word* buffers = reinterpret_cast<word*>(state + kBlocks);
    if (threadIdx.x < 8) { filled[threadIdx.x] = 0; consumed[threadIdx.x] = 0; }
    if (threadIdx.x < 256 && lane == 0)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                     :: "l"(reinterpret_cast<const float4*>(x) + first), "r"(4096) : "memory");
    if (threadIdx.x == 256) {
        const int old = __ldcg(state + blockIdx.x) & 1;
        parity = old;
        state[blockIdx.x] = old ^ 1;
    }
    __syncthreads();

    if (threadIdx.x < 256) {
        // Statistics warps.
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(256 - APPLY_REGS));
        const word keep = make_policy<FIRST_READ>();
        const word once = make_policy<0>();
        const word ahead = make_policy<PREFETCH_HINT>();
        const float4* source = reinterpret_cast<const float4*>(x) + first;
        #pragma unroll 1
        for (int s = 0; s < batch; ++s) {
            const float pivot = __ldg(x + ((size_t)s * kSample + blockIdx.x * kTile) * 4);
            double sum = 0, squares = 0;  // about the pivot
            #pragma unroll
            for (int q = 0; q < 4; ++q) {
                float4 v[8];
                #pragma unroll
                for (int k = 0; k < 8; ++k) v[k] = load_hinted(source + place(q * 8 + k), q == 0 ? keep : once);
#if PREFETCH_KB > 0
                if (lane == 0 && (q < 3 || s + 1 < batch))
                    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;"
                                 :: "l"(source + (q + 1) * kQuarter), "r"(PREFETCH_KB * 128),
                                    "l"(q == 3 ? keep : ahead) : "memory");
                __syncwarp();
#endif
                float centre = 0.f;
                #pragma unroll
                for (int k = 0; k < 8; ++k) centre += (v[k].x + v[k].y) + (v[k].z + v[k].w);
                centre *= 1.f / 32.f;
                float rest = 0.f, m2 = 0.f;
                #pragma unroll
                for (int k = 0; k < 8; ++k) {
                    const float a = v[k].x - centre, b = v[k].y - centre, c = v[k].z - centre, d = v[k].w - centre;
                    rest += (a + b) + (c + d);
                    m2 += fmaf(a, a, b * b) + fmaf(c, c, d * d);
                }
                const double shift = (double)centre - (double)pivot;
                sum += (double)rest + 32.0 * shift;
                squares += (double)m2 + shift * (2.0 * (double)rest + 32.0 * shift);

                if (q == 3) {
                    // Publish before waiting for the last slot.
                    sum = warp_sum(sum);
                    squares = warp_sum(squares);
                    if (lane == 0) exchange[s & 1][warp] = make_double2(sum, squares);
                    __syncwarp();
                    asm volatile("bar.sync 1, 256;" ::: "memory");
                    if (warp == 0) {
                        double2 total = exchange[s & 1][lane & 7];
                        #pragma unroll
                        for (int step = 4; step > 0; step /= 2) {
                            total.x += __shfl_xor_sync(0xffffffffu, total.x, step);
                            total.y += __shfl_xor_sync(0xffffffffu, total.y, step);
                        }
                        if (lane == 0) {
                            const int side = parity;
                            const double offset = total.x * (1.0 / kCount);
                            store_words(buffers + 2 * ((side * batch + s) * kBlocks + blockIdx.x),
                                        encode((double)pivot + offset), encode(total.y - total.x * offset));
                            store_words(buffers + 2 * (((side ^ 1) * batch + s) * kBlocks + blockIdx.x), kEmpty, kEmpty);
                        }
                        __syncwarp();
                    }
                }
                if (q > 0) {
                    wait_for(consumed + warp, 3 * (s - 1) + q);
                    #pragma unroll
                    for (int k = 0; k < 8; ++k) ring[((q - 1) * 8 + k) * 256] = v[k];
                    announce(filled + warp, 3 * s + q, lane);
                }
            }
            source += kSample;
        }
    } else {
        // Apply warps. A thread only reads back the weights that it wrote itself.
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(APPLY_REGS));
        const word once = make_policy<0>();
        const word write_policy = make_policy<STORE_HINT>();
        const float4* weights = reinterpret_cast<const float4*>(weight) + first;
        const float4* biases = reinterpret_cast<const float4*>(bias) + first;
        #pragma unroll 16
        for (int i = 0; i < 32; ++i) own[i * 256] = load_hinted(weights + place(i), once);
        float4 held[32];
        #pragma unroll
        for (int i = 0; i < 32; ++i) held[i] = load_hinted(biases + place(i), once);

        #pragma unroll 1
        for (int s = 0; s < batch; ++s) {
            if (warp == 0) {
                const word* slots = buffers + 2 * ((parity * batch + s) * kBlocks + lane);
                word a[4], b[4];
                #pragma unroll 1
                for (int spin = 0;; ++spin) {
                    #pragma unroll
                    for (int k = 0; k < 4; ++k)
                        asm volatile("ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%2];"
                                     : "=l"(a[k]), "=l"(b[k]) : "l"(slots + 64 * k) : "memory");
                    bool valid = true;
                    #pragma unroll
                    for (int k = 0; k < 4; ++k) valid = valid && a[k] != kEmpty && b[k] != kEmpty;
                    if (__all_sync(0xffffffffu, valid)) break;
                    if (spin > (1 << 22)) __trap();
                    __nanosleep(60);
                }
                // Chan's formula for equal parts, about the first part's mean.
                const double origin = __shfl_sync(0xffffffffu, __longlong_as_double((long long)a[0]), 0);
                double gaps = 0, spread = 0;
                #pragma unroll
                for (int k = 0; k < 4; ++k) {
                    const double gap = __longlong_as_double((long long)a[k]) - origin;
                    gaps += gap;
                    spread += __longlong_as_double((long long)b[k]) * (1.0 / kCount) + gap * gap;
                }
                gaps = warp_sum(gaps) * (1.0 / kBlocks);
                spread = warp_sum(spread) * (1.0 / kBlocks);
                if (lane == 0) {
                    const double mean = origin + gaps;
                    const double variance = fmax(spread - gaps * gaps, 0.0) + 1e-5;
                    // An approximation and a Newton step: no subroutine call while the registers are full.
                    double scale;
                    asm("rsqrt.approx.ftz.f64 %0, %1;" : "=d"(scale) : "d"(variance));
                    scale *= 1.5 - 0.5 * variance * scale * scale;
                    const float high = (float)mean;
                    result[s & 1] = make_float4(high, (float)scale, (float)(((double)high - mean) * scale), 0.f);
                }
                __syncwarp();
            }
            asm volatile("bar.sync 2, 256;" ::: "memory");
            const float4 r = result[s & 1];
            const float4* source = reinterpret_cast<const float4*>(x) + (size_t)s * kSample + first;
            float4* target = reinterpret_cast<float4*>(out) + (size_t)s * kSample + first;

            // The ring goes first, so that it refills while the first quarter comes from L2.
            float4 v[8];
            #pragma unroll
            for (int q = 1; q < 4; ++q) {
                wait_for(filled + warp, 3 * s + q);
                if (q == 3) {
                    #pragma unroll
                    for (int k = 0; k < 8; ++k)
                        if (k < EARLY_LOADS) v[k] = load_hinted(source + place(k), once);
                }
                #pragma unroll
                for (int k = 0; k < 8; ++k) {
                    const int i = q * 8 + k;
                    store_hinted(target + place(i), normalise(ring[(i - 8) * 256], r, own[i * 256], held[i]), write_policy);
                }
                announce(consumed + warp, 3 * s + q, lane);
            }
            #pragma unroll
            for (int k = EARLY_LOADS; k < 8; ++k) v[k] = load_hinted(source + place(k), once);
            #pragma unroll
            for (int k = 0; k < 8; ++k)
                store_hinted(target + place(k), normalise(v[k], r, own[k * 256], held[k]), write_policy);
        }
    }
}

__device__ double block_sum(double value) {
    __shared__ double partial[8];
    value = warp_sum(value);
    __syncthreads();
    if ((threadIdx.x & 31) == 0) partial[threadIdx.x >> 5] = value;
    __syncthreads();
    double total = 0;
    for (int w = 0; w < 8; ++w) total += partial[w];
    return total;
}

extern "C" __global__ void plain(const float* x, const float* weight, const float* bias, float* out, int cols) {
    x += (size_t)blockIdx.x * cols;
    out += (size_t)blockIdx.x * cols;
    double sum = 0, squares = 0;
    for (int i = threadIdx.x; i < cols; i += 256) sum += x[i];
    const double mean = block_sum(sum) / cols;
    for (int i = threadIdx.x; i < cols; i += 256) squares += (x[i] - mean) * (x[i] - mean);
    const double scale = rsqrt(block_sum(squares) / cols + 1e-5);
    for (int i = threadIdx.x; i < cols; i += 256) out[i] = (float)((x[i] - mean) * scale * weight[i] + bias[i]);
}
"""
module = native.cuda(
    SOURCE,
    APPLY_REGS=APPLY_REGS,
    EARLY_LOADS=EARLY_LOADS,
    PREFETCH_KB=PREFETCH_KB,
    PREFETCH_HINT=PREFETCH_HINT,
    FIRST_READ=FIRST_READ,
    STORE_HINT=STORE_HINT,
)


class ModelNew(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.norm = nn.LayerNorm(shape)
        self.key = None
        self.slots = None
        self.sms = 0

    def forward(self, x):
        x, weight, bias = x.contiguous(), self.norm.weight, self.norm.bias
        out = torch.empty_like(x)
        cols = weight.numel()
        batch = x.numel() // cols
        if self.key != (x.device, batch):
            self.key = (x.device, batch)
            self.slots = torch.full((BLOCKS + 2 * batch * BLOCKS * 4,), -1, dtype=torch.int32, device=x.device)
            self.sms = torch.cuda.get_device_properties(x.device).multi_processor_count
        aligned = (x.data_ptr() | weight.data_ptr() | bias.data_ptr()) % 16 == 0
        if cols == COLS and self.sms >= BLOCKS and aligned:
            module.pipeline[BLOCKS, 512, 224 * 1024](x, weight, bias, out, self.slots, batch)
        else:
            module.plain[batch, 256](x, weight, bias, out, cols)
        return out
