# optional seed
"""One block for each row, held in registers: one read, one barrier, one write."""

import torch
from torch import nn

from evolve import native

THREADS = 256  # tune: 64, 128, 256, 512
LOAD_MODE = 1  # tune: 0, 1, 2
STORE_MODE = 0  # tune: 0, 1, 2, 3

SOURCE = r"""
#include <cuda_bf16.h>
#include <cuda_fp16.h>

__device__ __forceinline__ uint4 load_x(const uint4* p) {
    uint4 v;
#if LOAD_MODE == 0
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p));
#elif LOAD_MODE == 1
    unsigned long long policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p), "l"(policy));
#else
    v = __ldcs(p);
#endif
    return v;
}

__device__ __forceinline__ uint4 load_weight(const uint4* p) {
    uint4 v;
    asm volatile("ld.global.nc.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p));
    return v;
}

__device__ __forceinline__ void store_out(uint4* p, uint4 v) {
#if STORE_MODE == 0
    *p = v;
#elif STORE_MODE == 1
    __stcg(p, v);
#elif STORE_MODE == 2
    __stcs(p, v);
#else
    asm volatile("st.global.L1::no_allocate.v4.u32 [%0], {%1,%2,%3,%4};"
                 :: "l"(p), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
#endif
}

__device__ __forceinline__ float2 unpack(unsigned bits) {
    return __half22float2(*reinterpret_cast<__half2*>(&bits));
}

__device__ __forceinline__ float pair_squares(unsigned bits) {
    float2 f = unpack(bits);
    return fmaf(f.x, f.x, f.y * f.y);
}

__device__ __forceinline__ unsigned pair_scaled(unsigned x, unsigned w, float scale) {
    float2 a = unpack(x), b = unpack(w);
    __half2 h = __floats2half2_rn(a.x * scale * b.x, a.y * scale * b.y);
    return *reinterpret_cast<unsigned*>(&h);
}

__device__ __forceinline__ float block_sum(float value) {
    __shared__ __align__(16) float partial[THREADS / 32];
#pragma unroll
    for (int d = 16; d > 0; d >>= 1) value += __shfl_xor_sync(0xffffffffu, value, d);
    if ((threadIdx.x & 31) == 0) partial[threadIdx.x >> 5] = value;
    __syncthreads();
    float total = partial[0];
#pragma unroll
    for (int i = 1; i < THREADS / 32; ++i) total += partial[i];
    return total;
}

extern "C" __global__ void __launch_bounds__(THREADS) rmsnorm_fast(const half* x, const half* weight, half* out) {
    constexpr int LOADS = 512 / THREADS;
    const size_t base = (size_t)blockIdx.x * 512 + threadIdx.x;
    const uint4* xp = reinterpret_cast<const uint4*>(x) + base;
    const uint4* wp = reinterpret_cast<const uint4*>(weight) + threadIdx.x;
    uint4* op = reinterpret_cast<uint4*>(out) + base;
    uint4 v[LOADS], w[LOADS];
#pragma unroll
    for (int j = 0; j < LOADS; ++j) v[j] = load_x(xp + j * THREADS);
#pragma unroll
    for (int j = 0; j < LOADS; ++j) w[j] = load_weight(wp + j * THREADS);
    float squares = 0.f;
#pragma unroll
    for (int j = 0; j < LOADS; ++j)
        squares += (pair_squares(v[j].x) + pair_squares(v[j].y)) + (pair_squares(v[j].z) + pair_squares(v[j].w));
    const float scale = rsqrtf(block_sum(squares) * (1.f / 4096.f) + 1e-05f);
#pragma unroll
    for (int j = 0; j < LOADS; ++j) {
        uint4 r;
        r.x = pair_scaled(v[j].x, w[j].x, scale);
        r.y = pair_scaled(v[j].y, w[j].y, scale);
        r.z = pair_scaled(v[j].z, w[j].z, scale);
        r.w = pair_scaled(v[j].w, w[j].w, scale);
        store_out(op + j * THREADS, r);
    }
}

extern "C" __global__ void rmsnorm(const T* x, const T* weight, T* out, int cols) {
    x += (size_t)blockIdx.x * cols;
    out += (size_t)blockIdx.x * cols;
    float squares = 0;
    for (int i = threadIdx.x; i < cols; i += THREADS) squares += float(x[i]) * float(x[i]);
    float scale = rsqrtf(block_sum(squares) / cols + 1e-05f);
    for (int i = threadIdx.x; i < cols; i += THREADS) out[i] = T(float(x[i]) * scale * float(weight[i]));
}
"""
TYPES = {torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}
MODULES = {
    dtype: native.cuda(SOURCE, T=name, THREADS=THREADS, LOAD_MODE=LOAD_MODE, STORE_MODE=STORE_MODE)
    for dtype, name in TYPES.items()
}


class Kernel(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, x, weight):
        x = x.contiguous()
        out = torch.empty_like(x)
        rows, cols = x.shape
        weight = weight if weight.dtype == x.dtype else weight.to(x.dtype)
        module = MODULES[x.dtype]
        if x.dtype == torch.float16 and cols == 4096 and x.data_ptr() % 16 == 0 and weight.data_ptr() % 16 == 0:
            module.rmsnorm_fast[rows, THREADS](x, weight, out)
        else:
            module.rmsnorm[rows, THREADS](x, weight, out, cols)
        return out


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = Kernel()

    def forward(self, x, weight):
        return self.kernel.forward(x.reshape(-1, x.shape[-1]), weight.to(x.dtype).contiguous().view(-1)).view(x.shape)
