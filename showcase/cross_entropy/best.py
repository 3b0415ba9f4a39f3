"""One block holds each row in registers, and the last block writes the mean. Other shapes take two passes."""

import torch
from torch import nn

from evolve import native

ROW_THREADS = 512  # tune: 256, 512, 1024
RESIDENT = 2  # tune: 2, 3
EVICT_HINT = 1  # tune: 0, 1

THREADS = 256

FAST_SOURCE = r"""
#include <cuda_fp16.h>

constexpr int kClasses = 32000;
constexpr int kVectors = kClasses / 8;
constexpr int kWarps = ROW_THREADS / 32;
constexpr int kEach = (kVectors + ROW_THREADS - 1) / ROW_THREADS;
constexpr float kLog2e = 1.4426950408889634f;

__device__ __forceinline__ float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

__device__ __forceinline__ __half2 as_pair(unsigned bits) {
    return *reinterpret_cast<__half2*>(&bits);
}

__device__ __forceinline__ float pair_terms(unsigned bits, float peak) {
    float2 f = __half22float2(as_pair(bits));
    return fast_exp2((f.x - peak) * kLog2e) + fast_exp2((f.y - peak) * kLog2e);
}

__device__ __forceinline__ float warp_sum(float value) {
    #pragma unroll
    for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(0xffffffffu, value, step);
    return value;
}

__device__ __forceinline__ float warp_max(float value) {
    #pragma unroll
    for (int step = 16; step > 0; step /= 2) value = fmaxf(value, __shfl_xor_sync(0xffffffffu, value, step));
    return value;
}

__device__ __forceinline__ uint4 load_once(const uint4* p) {
    uint4 v;
#if EVICT_HINT
    unsigned long long policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p), "l"(policy));
#else
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p));
#endif
    return v;
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS, MIN_BLOCKS) fused_loss(const half* logits, const long long* labels, float* losses, int* counter, half* out, int rows) {
    __shared__ float peaks[kWarps], totals[kWarps];
    __shared__ float chosen;
    __shared__ int last;

    const int tid = threadIdx.x, lane = tid & 31, warp = tid >> 5;
    const half* row = logits + (size_t)blockIdx.x * kClasses;
    const uint4* source = reinterpret_cast<const uint4*>(row) + tid;

    int label = 0;
    if (tid == ROW_THREADS - 1) label = (int)labels[blockIdx.x];
    uint4 v[kEach];
    #pragma unroll
    for (int k = 0; k < kEach; ++k) {
        v[k] = make_uint4(0xfc00fc00u, 0xfc00fc00u, 0xfc00fc00u, 0xfc00fc00u);
        if ((k + 1) * ROW_THREADS <= kVectors || k * ROW_THREADS + tid < kVectors)
            v[k] = load_once(source + k * ROW_THREADS);
    }
    half picked = __ushort_as_half((unsigned short)0);
    if (tid == ROW_THREADS - 1) picked = row[label];

    __half2 top = as_pair(0xfbfffbffu);  // -65504: finite, so -inf never meets -inf
    #pragma unroll
    for (int k = 0; k < kEach; ++k)
        top = __hmax2(top, __hmax2(__hmax2(as_pair(v[k].x), as_pair(v[k].y)),
                                   __hmax2(as_pair(v[k].z), as_pair(v[k].w))));
    const float peak = warp_max(fmaxf(__low2float(top), __high2float(top)));

    float total = 0.f;
    #pragma unroll
    for (int k = 0; k < kEach; ++k)
        total += (pair_terms(v[k].x, peak) + pair_terms(v[k].y, peak))
               + (pair_terms(v[k].z, peak) + pair_terms(v[k].w, peak));
    total = warp_sum(total);
    if (lane == 0) { peaks[warp] = peak; totals[warp] = total; }
    if (tid == ROW_THREADS - 1) chosen = __half2float(picked);
    __syncthreads();

    if (warp == 0) {
        const float p = lane < kWarps ? peaks[lane] : -65504.f;
        const float t = lane < kWarps ? totals[lane] : 0.f;
        const float row_peak = warp_max(p);
        const float row_total = warp_sum(t * fast_exp2((p - row_peak) * kLog2e));
        if (lane == 0) {
            __stcg(losses + blockIdx.x, (row_peak - chosen) + logf(row_total));
            unsigned ticket;  // wraps to zero at the last block
            asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                         : "=r"(ticket) : "l"(counter), "r"(rows - 1) : "memory");
            last = ticket == (unsigned)(rows - 1);
        }
    }
    __syncthreads();
    if (!last) return;

    float sum = 0.f;
    #pragma unroll 2
    for (int i = tid; i < rows / 4; i += ROW_THREADS) {
        const float4 part = __ldcg(reinterpret_cast<const float4*>(losses) + i);
        sum += (part.x + part.y) + (part.z + part.w);
    }
    if (tid < (rows & 3)) sum += __ldcg(losses + (rows & ~3) + tid);
    sum = warp_sum(sum);
    if (lane == 0) totals[warp] = sum;
    __syncthreads();
    if (warp == 0) {
        sum = warp_sum(lane < kWarps ? totals[lane] : 0.f);
        if (lane == 0) out[0] = __float2half_rn(sum / rows);
    }
}
"""

SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>

__device__ float block_max(float value) {
    __shared__ float partial[THREADS];
    __syncthreads();
    partial[threadIdx.x] = value;
    for (int step = THREADS / 2; step > 0; step /= 2) {
        __syncthreads();
        if (threadIdx.x < step)
            partial[threadIdx.x] = fmaxf(partial[threadIdx.x], partial[threadIdx.x + step]);
    }
    __syncthreads();
    return partial[0];
}

__device__ float block_sum(float value) {
    __shared__ float partial[THREADS];
    __syncthreads();
    partial[threadIdx.x] = value;
    for (int step = THREADS / 2; step > 0; step /= 2) {
        __syncthreads();
        if (threadIdx.x < step) partial[threadIdx.x] += partial[threadIdx.x + step];
    }
    __syncthreads();
    return partial[0];
}

extern "C" __global__ void row_losses(const T* logits, const long long* labels, float* losses, int classes) {
    logits += (size_t)blockIdx.x * classes;
    float peak = float(logits[0]), total = 0;
    for (int i = threadIdx.x; i < classes; i += THREADS) peak = fmaxf(peak, float(logits[i]));
    peak = block_max(peak);
    for (int i = threadIdx.x; i < classes; i += THREADS) total += expf(float(logits[i]) - peak);
    total = block_sum(total);
    if (threadIdx.x == 0) losses[blockIdx.x] = peak - float(logits[labels[blockIdx.x]]) + logf(total);
}
"""
TYPES = {torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}
MODULES = {dtype: native.cuda(SOURCE, T=name, THREADS=THREADS) for dtype, name in TYPES.items()}
FAST = native.cuda(
    FAST_SOURCE, ROW_THREADS=ROW_THREADS, MIN_BLOCKS=min(RESIDENT, 2048 // ROW_THREADS), EVICT_HINT=EVICT_HINT
)


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.counter = None

    def forward(self, logits, labels):
        logits, labels = logits.contiguous(), labels.contiguous()
        rows, classes = logits.shape
        device = logits.device
        losses = torch.empty(rows, dtype=torch.float32, device=device)
        if logits.dtype == torch.float16 and classes == 32000 and logits.data_ptr() % 16 == 0:
            if self.counter is None or self.counter.device != device:
                self.counter = torch.zeros(1, dtype=torch.int32, device=device)
            out = torch.empty(1, dtype=logits.dtype, device=device)
            FAST.fused_loss[rows, ROW_THREADS](logits, labels, losses, self.counter, out, rows)
            return out.view(())
        MODULES[logits.dtype].row_losses[rows, THREADS](logits, labels, losses, classes)
        return losses.mean().to(logits.dtype)
