"""One block for each row, with all of its streaming vector loads issued up front."""

import torch
from torch import nn

from evolve import native

THREADS = 256  # tune: 64, 128, 256, 512, 1024
EVICT_MODE = 1  # tune: 0, 1, 2
FETCH_WIDE = 0  # tune: 0, 1
SKIP_L1 = 1  # tune: 0, 1

SOURCE = r"""
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#if FETCH_WIDE
#define FETCH_HINT ".L2::256B"
#else
#define FETCH_HINT ""
#endif
#if SKIP_L1
#define LOAD_OP "ld.global.nc.L1::no_allocate"
#else
#define LOAD_OP "ld.global.nc"
#endif

__device__ __forceinline__ uint4 stream_load(const uint4* p, unsigned long long policy) {
    uint4 v;
#if EVICT_MODE
    asm volatile(LOAD_OP ".L2::cache_hint" FETCH_HINT ".v4.u32 {%0,%1,%2,%3}, [%4], %5;"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p), "l"(policy));
#else
    asm volatile(LOAD_OP FETCH_HINT ".v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p));
#endif
    return v;
}

__device__ __forceinline__ float pair_sum(unsigned bits) {
    float2 f = __half22float2(*reinterpret_cast<__half2*>(&bits));
    return f.x + f.y;
}

// The result is valid in thread 0.
__device__ __forceinline__ float block_sum(float value) {
    __shared__ float partial[THREADS / 32];
#pragma unroll
    for (int d = 16; d > 0; d >>= 1) value += __shfl_xor_sync(0xffffffffu, value, d);
    if ((threadIdx.x & 31) == 0) partial[threadIdx.x >> 5] = value;
    __syncthreads();
    if (threadIdx.x < 32) {
        value = partial[threadIdx.x & (THREADS / 32 - 1)];
#pragma unroll
        for (int d = THREADS / 64; d > 0; d >>= 1) value += __shfl_xor_sync(0xffffffffu, value, d);
    }
    return value;
}

extern "C" __global__ void __launch_bounds__(THREADS) row_sums_fast(const half* x, half* out) {
    constexpr int LOADS = 1024 / THREADS;
    unsigned long long policy = 0;
#if EVICT_MODE == 1
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
#elif EVICT_MODE == 2
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 0.5;" : "=l"(policy));
#endif
    const uint4* p = reinterpret_cast<const uint4*>(x) + (size_t)blockIdx.x * 1024 + threadIdx.x;
    uint4 v[LOADS];
#pragma unroll
    for (int j = 0; j < LOADS; ++j) v[j] = stream_load(p + j * THREADS, policy);
    float sum = 0.f;
#pragma unroll
    for (int j = 0; j < LOADS; ++j)
        sum += (pair_sum(v[j].x) + pair_sum(v[j].y)) + (pair_sum(v[j].z) + pair_sum(v[j].w));
    sum = block_sum(sum);
    if (threadIdx.x == 0) out[blockIdx.x] = __float2half_rn(sum);
}

extern "C" __global__ void row_sums(const T* x, T* out, int cols) {
    x += (size_t)blockIdx.x * cols;
    float sum = 0;
    for (int i = threadIdx.x; i < cols; i += THREADS) sum += float(x[i]);
    sum = block_sum(sum);
    if (threadIdx.x == 0) out[blockIdx.x] = T(sum);
}
"""
TYPES = {torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}
MODULES = {
    dtype: native.cuda(SOURCE, T=name, THREADS=THREADS, EVICT_MODE=EVICT_MODE, FETCH_WIDE=FETCH_WIDE, SKIP_L1=SKIP_L1)
    for dtype, name in TYPES.items()
}


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        rows, cols = x.shape
        out = torch.empty(rows, dtype=x.dtype, device=x.device)
        module = MODULES[x.dtype]
        if x.dtype == torch.float16 and cols == 8192 and x.data_ptr() % 16 == 0:
            module.row_sums_fast[rows, THREADS](x, out)
        else:
            module.row_sums[rows, THREADS](x, out, cols)
        return out
