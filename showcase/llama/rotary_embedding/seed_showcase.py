# optional seed
"""One wave of blocks: bulk loads up front, rotation in shared memory, bulk stores."""

import torch
from torch import nn

from evolve import native

THREADS = 256  # tune: 64, 128, 256
CHUNK_BYTES = 4096  # tune: 4096, 8192
CHUNKS = 8  # tune: 2, 4, 8, 16
LOAD_EVICT = 1  # tune: 0, 1
STORE_EVICT = 0  # tune: 0, 1

SOURCE = r"""
#include <cuda_bf16.h>
#include <cuda_fp16.h>

__device__ __forceinline__ float2 unpack(unsigned bits) {
    return __half22float2(*reinterpret_cast<__half2*>(&bits));
}

__device__ __forceinline__ unsigned turn(unsigned bits, float c, float s) {
    float2 f = unpack(bits);
    __half2 h = __floats2half2_rn(f.x * c - f.y * s, f.x * s + f.y * c);
    return *reinterpret_cast<unsigned*>(&h);
}

__device__ __forceinline__ unsigned long long evict_first_policy() {
    unsigned long long policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

__device__ __forceinline__ void bulk_load(unsigned dst, const char* src, unsigned bar) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(bar), "r"(CHUNK_BYTES) : "memory");
#if LOAD_EVICT
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                 :: "r"(dst), "l"(src), "r"(CHUNK_BYTES), "r"(bar), "l"(evict_first_policy()) : "memory");
#else
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :: "r"(dst), "l"(src), "r"(CHUNK_BYTES), "r"(bar) : "memory");
#endif
}

__device__ __forceinline__ void bulk_store(char* dst, unsigned src) {
#if STORE_EVICT
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;"
                 :: "l"(dst), "r"(src), "r"(CHUNK_BYTES), "l"(evict_first_policy()) : "memory");
#else
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
                 :: "l"(dst), "r"(src), "r"(CHUNK_BYTES) : "memory");
#endif
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

__device__ __forceinline__ void wait_for(unsigned bar) {
#pragma unroll 1
    for (int tries = 0; tries < (1 << 22); ++tries) {
        unsigned done;
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
                     : "=r"(done) : "r"(bar) : "memory");
        if (done) return;
    }
    __trap();
}

// The number of chunks in a head is a power of two that divides the grid.
extern "C" __global__ void rotary_bulk(const half* x, const half* cosines, const half* sines, half* out, int slices) {
    constexpr int VECTORS = CHUNK_BYTES / 16;
    constexpr int EACH = VECTORS / THREADS;
    extern __shared__ __align__(128) uint4 tiles[];
    const unsigned data = (unsigned)__cvta_generic_to_shared(tiles);
    const unsigned bars = data + CHUNKS * CHUNK_BYTES;
    const size_t first = (size_t)blockIdx.x * CHUNK_BYTES;
    const size_t stride = (size_t)gridDim.x * CHUNK_BYTES;

    // Request the tables first, so that they do not queue behind x.
    const unsigned position = (blockIdx.x & (slices - 1)) * VECTORS + threadIdx.x;
    uint2 c[EACH], s[EACH];
#pragma unroll
    for (int j = 0; j < EACH; ++j) {
        c[j] = __ldg(reinterpret_cast<const uint2*>(cosines) + position + j * THREADS);
        s[j] = __ldg(reinterpret_cast<const uint2*>(sines) + position + j * THREADS);
    }

    if (threadIdx.x == 0) {
#pragma unroll
        for (int k = 0; k < CHUNKS; ++k)
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(bars + 8 * k) : "memory");
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#pragma unroll
        for (int k = 0; k < CHUNKS; ++k)
            bulk_load(data + k * CHUNK_BYTES, reinterpret_cast<const char*>(x) + first + k * stride, bars + 8 * k);
    }
    __syncthreads();

#pragma unroll
    for (int k = 0; k < CHUNKS; ++k) {
        wait_for(bars + 8 * k);
        uint4* tile = tiles + k * VECTORS + threadIdx.x;
#pragma unroll
        for (int j = 0; j < EACH; ++j) {
            const float2 c0 = unpack(c[j].x), c1 = unpack(c[j].y), s0 = unpack(s[j].x), s1 = unpack(s[j].y);
            uint4 v = tile[j * THREADS];
            v.x = turn(v.x, c0.x, s0.x);
            v.y = turn(v.y, c0.y, s0.y);
            v.z = turn(v.z, c1.x, s1.x);
            v.w = turn(v.w, c1.y, s1.y);
            tile[j * THREADS] = v;
        }
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncthreads();
        if (threadIdx.x == 0) bulk_store(reinterpret_cast<char*>(out) + first + k * stride, data + k * CHUNK_BYTES);
    }
    if (threadIdx.x == 0) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

extern "C" __global__ void rotary(const T* x, const T* cos, const T* sin, T* out, int pairs, int angles) {
    int pair = blockIdx.x * THREADS + threadIdx.x;
    if (pair >= pairs) return;
    float even = x[2 * pair], odd = x[2 * pair + 1], c = cos[pair % angles], s = sin[pair % angles];
    out[2 * pair] = T(even * c - odd * s);
    out[2 * pair + 1] = T(even * s + odd * c);
}
"""
TYPES = {torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}
MODULES = {
    dtype: native.cuda(
        SOURCE, T=name, THREADS=THREADS, CHUNK_BYTES=CHUNK_BYTES, CHUNKS=CHUNKS,
        LOAD_EVICT=LOAD_EVICT, STORE_EVICT=STORE_EVICT,
    )
    for dtype, name in TYPES.items()
}


class Kernel(nn.Module):
    def forward(self, x, cos, sin):
        x, cos, sin = x.contiguous(), cos.contiguous(), sin.contiguous()
        out = torch.empty_like(x)
        pairs, angles = x.numel() // 2, cos.numel()
        module = MODULES[x.dtype]
        slices, rest = divmod(4 * angles, CHUNK_BYTES)
        if (
            x.dtype == torch.float16
            and rest == 0
            and (slices & (slices - 1)) == 0
            and pairs % (angles * CHUNKS) == 0
            and x.data_ptr() % 16 == 0
            and cos.data_ptr() % 8 == 0
            and sin.data_ptr() % 8 == 0
        ):
            grid = 4 * pairs // (CHUNK_BYTES * CHUNKS)
            module.rotary_bulk[grid, THREADS, CHUNKS * (CHUNK_BYTES + 8)](x, cos, sin, out, slices)
        else:
            module.rotary[-(-pairs // THREADS), THREADS](x, cos, sin, out, pairs, angles)
        return out


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = Kernel()

    def forward(self, x, cos, sin):
        return self.kernel.forward(x, cos.to(x.dtype).reshape(-1, cos.shape[-1]), sin.to(x.dtype).reshape(-1, sin.shape[-1]))
