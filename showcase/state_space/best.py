import torch
from torch import nn
from cuda.bindings import driver as cu
from evolve import native

CLUSTER_N = 4  # tune: 2, 4
UNROLL_N = 4  # tune: 1, 2, 4
EARLY_Y = 1  # tune: 0, 1
SCALE_FIRST = 0  # tune: 0, 1
N_LOCAL = 4  # tune: 2, 4, 6
N_PRIVATE = 1  # tune: 0, 1, 2
FIRST_X = 2  # tune: 0, 2, 4
LAZY_BITS = 20
N_HELP = 16


def _wgmma(name, n, from_regs, trans):
    r = n // 2
    acc = ",".join(f"%{i}" for i in range(r))
    outs = ",".join(f'"+f"(d[{i}])' for i in range(r))
    if from_regs:
        args = "u32 a0, u32 a1, u32 a2, u32 a3, u64 db, int keep"
        ops = f"{{%{r},%{r+1},%{r+2},%{r+3}}}, %{r+4}, p, 1, 1, {trans}"
        ins = '"r"(a0),"r"(a1),"r"(a2),"r"(a3),"l"(db),"r"(keep)'
        pred = r + 5
    else:
        args = "u64 da, u64 db, int keep"
        ops = f"%{r}, %{r+1}, p, 1, 1, 0, {trans}"
        ins = '"l"(da),"l"(db),"r"(keep)'
        pred = r + 2
    return (
        f"DEV void {name}(float (&d)[{r}], {args}) {{\n"
        f'  asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{pred}, 0; '
        f'wgmma.mma_async.sync.aligned.m64n{n}k16.f32.bf16.bf16 {{{acc}}}, {ops}; }}"\n'
        f'    : {outs} : {ins} : "memory");\n}}\n'
    )


SOURCE = (
    r"""
#include <cuda.h>
typedef unsigned int u32;
typedef unsigned long long u64;
#define DEV __device__ __forceinline__
"""
    + _wgmma("mma_rs64", 64, True, 0)
    + _wgmma("mma_rs32", 32, True, 0)
    + _wgmma("mma_rs64t", 64, True, 1)
    + _wgmma("mma_ss64", 64, False, 0)
    + r"""
// Four stages of b and c, six tiles of x (then y), two tiles of scores, and the tables.
constexpr u32 STAGE = 32768, OFF_C = 16384, OFF_X = 131072, OFF_S = 180224;
constexpr u32 OFF_E = 196608, OFF_F = 212992, OFF_M = 217088, OFF_W = 221184, OFF_D = 225280, OFF_BAR = 229376;
constexpr u64 POL_FIRST = 0x12F0000000000000ull, POL_NORMAL = 0x1000000000000000ull;

DEV void wg_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void wg_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int N> DEV void wg_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(N) : "memory"); }
template <int N> DEV void pin(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(d[i]) :: "memory");
}
template <int N> DEV void pin(u32 (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+r"(d[i]) :: "memory");
}
// Bounded wait: a thread whose budget runs out stops waiting, and traps at the end of the kernel.
DEV void bar_wait(u32 bar, u32 parity, int& budget) {
  asm volatile("{\n.reg .pred p;\nWAIT_LOOP:\n"
               "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
               "@p bra WAIT_DONE;\n"
               "sub.s32 %0, %0, 1;\n"
               "setp.gt.s32 p, %0, 0;\n"
               "@p bra WAIT_LOOP;\n"
               "WAIT_DONE:\n}" : "+r"(budget) : "r"(bar), "r"(parity) : "memory");
}
DEV void bar_arrive(u32 bar) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(bar) : "memory"); }
DEV u32 bar_test(u32 bar, u32 parity) {
  u32 ok;
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(ok) : "r"(bar), "r"(parity) : "memory");
  return ok;
}
DEV void bar_arrive_if(u32 bar, int on) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" :: "r"(bar), "r"(on) : "memory");
}
DEV void bar_remote_if(u32 bar, int on) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" :: "r"(bar), "r"(on) : "memory");
}
DEV void bar_expect(u32 bar, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(bar), "r"(bytes) : "memory");
}
DEV void tma_load(u32 dst, const CUtensorMap* m, int c0, int c1, u32 bar, u64 pol) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;"
               :: "r"(dst), "l"(m), "r"(c0), "r"(c1), "r"(bar), "l"(pol) : "memory");
}
DEV void tma_multi(u32 dst, const CUtensorMap* m, int c0, int c1, u32 bar) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
               :: "r"(dst), "l"(m), "r"(c0), "r"(c1), "r"(bar), "h"((unsigned short)((1 << CLUSTER_N) - 1)) : "memory");
}
DEV void bulk_prefetch(const void* p, u32 bytes, u64 pol) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" :: "l"(p), "r"(bytes), "l"(pol) : "memory");
}
DEV void cluster_wait() { __syncwarp(); asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }
DEV u64 desc_k(u32 a) { return (0x40000040ull << 32) | (u64)(((a & 0x3FFFF) >> 4) | (1u << 16)); }
DEV u64 desc_mn(u32 a) { return (0x40000040ull << 32) | (u64)(((a & 0x3FFFF) >> 4) | (512u << 16)); }
DEV u32 pack(float lo, float hi) { u32 r; asm volatile("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo)); return r; }
DEV u32 twice(float v) { return pack(v, v); }
DEV u32 mul2(u32 a, u32 b) { u32 r; asm volatile("mul.rn.bf16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b)); return r; }
DEV u32 fma2(u32 a, u32 b, u32 c) { u32 r; asm volatile("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(c)); return r; }
DEV float ex2(float x) { float r; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x)); return r; }
DEV float lg2(float x) { float r; asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x)); return r; }
DEV float lds1(u32 a) { float r; asm volatile("ld.shared.f32 %0, [%1];" : "=f"(r) : "r"(a) : "memory"); return r; }
DEV float4 lds4(u32 a) {
  float4 r;
  asm volatile("ld.shared.v4.f32 {%0,%1,%2,%3}, [%4];" : "=f"(r.x), "=f"(r.y), "=f"(r.z), "=f"(r.w) : "r"(a) : "memory");
  return r;
}
DEV void sts1(u32 a, u32 v) { asm volatile("st.shared.b32 [%0], %1;" :: "r"(a), "r"(v) : "memory"); }
DEV void load_factors(u32 (&f)[8], u32 a) {
#pragma unroll
  for (int i = 0; i < 2; i++)
    asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(f[4 * i]), "=r"(f[4 * i + 1]), "=r"(f[4 * i + 2]), "=r"(f[4 * i + 3]) : "r"(a + i * 64) : "memory");
}
DEV void load_x(u32 (&x)[16], u32 a) {
#pragma unroll
  for (int kk = 0; kk < 4; kk++)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(x[4 * kk]), "=r"(x[4 * kk + 1]), "=r"(x[4 * kk + 2]), "=r"(x[4 * kk + 3])
                 : "r"(a + kk * 2048) : "memory");
}
DEV void stsm(u32 a, u32 r0, u32 r1, u32 r2, u32 r3) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" :: "r"(a), "r"(r0), "r"(r1), "r"(r2), "r"(r3) : "memory");
}
DEV void stsm_t(u32 a, u32 r0, u32 r1, u32 r2, u32 r3) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" :: "r"(a), "r"(r0), "r"(r1), "r"(r2), "r"(r3) : "memory");
}
DEV float ldg(const float* p) { float r; asm volatile("ld.global.nc.f32 %0, [%1];" : "=f"(r) : "l"(p)); return r; }
DEV float softplus4(float raw) {
  const float v = raw - 4.f, u = ex2(v * 1.4426950408889634f);
  const float series = u * fmaf(u, fmaf(u, fmaf(u, fmaf(u, 0.2f, -0.25f), 0.33333334f), -0.5f), 1.f);
  const float direct = lg2(1.f + u) * 0.6931471805599453f;
  return v > 20.f ? v : (u < 0.09f ? series : direct);
}

// C B^T of one chunk, as bf16 fragments.
DEV void gram(u32 stage, float (&acc)[32], u32 (&q)[16]) {
  const u64 da = desc_k(stage + OFF_C), db = desc_k(stage);
  pin(acc);
  wg_fence();
#pragma unroll
  for (int kk = 0; kk < 8; kk++) {
    const int o = (kk >> 2) * 512 + (kk & 3) * 2;
    mma_ss64(acc, da + o, db + o, kk > 0);
  }
  wg_commit();
  wg_wait<0>();
  pin(acc);
#pragma unroll
  for (int i = 0; i < 16; i++) q[i] = pack(acc[2 * i], acc[2 * i + 1]);
}

DEV void update(float (&H)[32], u32 (&x)[16], u64 db) {
  wg_fence();
#pragma unroll
  for (int kk = 0; kk < 4; kk++) mma_rs64t(H, x[4 * kk], x[4 * kk + 1], x[4 * kk + 2], x[4 * kk + 3], db + kk * 128, 1);
  wg_commit();
}

extern "C" __global__ void __cluster_dims__(CLUSTER_N, 1, 1) __launch_bounds__(512, 1)
scan(const float* raw, const uint4* px, const uint4* pb, const uint4* pc,
     uint4* grams, int* flags, int* epochs,
     const __grid_constant__ CUtensorMap mx, const __grid_constant__ CUtensorMap mb,
     const __grid_constant__ CUtensorMap mc, const __grid_constant__ CUtensorMap my) {
  extern __shared__ __align__(1024) unsigned char smem[];
  const u32 sb = ((u32)__cvta_generic_to_shared(smem) + 1023) & ~1023u;
  // FULL: a chunk's inputs have landed. READY: so have its tables and scores.
  // YFULL: its x tile holds y, and its scores are spent. XFREE: that tile has been stored.
  const u32 FULL = sb + OFF_BAR, EMPTY = FULL + 32, READY = FULL + 64, YFULL = FULL + 96, XFREE = FULL + 160, TAB = FULL + 224;
  const int tid = threadIdx.x, lane = tid & 31;
  const int warp = __shfl_sync(0xffffffffu, tid >> 5, 0);
  const int w = warp & 3;
  const bool helper = blockIdx.x < N_HELP;
  const int id = (int)blockIdx.x - N_HELP;
  const int batch = helper ? (blockIdx.x & 3) : id / 24;
  const int head = helper ? 0 : id % 24;
  const int rank = blockIdx.x % CLUSTER_N;
  const int row0 = batch * 2048;
  const int first = N_LOCAL + (blockIdx.x >> 2);  // a helper's first chunk
  int budget = 1 << 22;

  // Each warp sets up four barriers. Warp 12 has FULL, so it can request the first tiles at once.
  {
    const int group = (warp + 4) & 15;
    const int count = group == 1 ? (helper ? 4 : 4 * CLUSTER_N) : (group >= 2 && group <= 4) ? 4 : 1;
    if (lane == 0) {
#pragma unroll
      for (int i = 0; i < 4; i++)
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(FULL + group * 32 + i * 8), "r"(count) : "memory");
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
  }
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  if (warp >= 12 && lane == 0) {
    if (warp == 14) {
      asm volatile("prefetch.tensormap [%0];" :: "l"(&mb) : "memory");
      asm volatile("prefetch.tensormap [%0];" :: "l"(&mc) : "memory");
      asm volatile("prefetch.tensormap [%0];" :: "l"(&mx) : "memory");
    } else if (warp == 13) {
      // These need no descriptor, so the data travels while the descriptors do.
      if (!helper) {
        bulk_prefetch(raw + row0 * 24 + head * 512, 2048, POL_NORMAL);
        if (FIRST_X > 0) bulk_prefetch(((head & 1) ? pc : pb) + row0 * 16 + (head >> 1) * 256, 4096, POL_NORMAL);
#pragma unroll
        for (int k = 0; k < FIRST_X; k++) bulk_prefetch(px + (row0 + k * 64) * 192 + head * 512, 8192, POL_FIRST);
      }
    } else if (warp == 12) {
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#pragma unroll 1
      for (int r = 0; r < N_PRIVATE; r++) {
        const u32 dst = sb + r * STAGE, bar = FULL + r * 8;
        const int at = row0 + (helper ? first + r * (N_HELP / 4) : r) * 64;
        bar_expect(bar, helper ? STAGE : STAGE + 8192);
        if (!helper) tma_load(sb + OFF_X + r * 8192, &mx, head * 64, at, bar, POL_FIRST);
        tma_load(dst, &mb, 0, at, bar, POL_NORMAL);
        tma_load(dst + 16384, &mc, 0, at, bar, POL_NORMAL);
        tma_load(dst + 8192, &mb, 64, at, bar, POL_NORMAL);
        tma_load(dst + 24576, &mc, 64, at, bar, POL_NORMAL);
      }
    }
  }
  __syncwarp();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 64;");
    float r0 = 0.f, r1 = 0.f, r2 = 0.f, r3 = 0.f;
    const float* rp = raw + (row0 + warp * 128 + 4 * lane) * 24 + head;
    if (warp < 2 && !helper) { r0 = ldg(rp); r1 = ldg(rp + 24); r2 = ldg(rp + 48); r3 = ldg(rp + 72); }
    cluster_wait();
    if (warp == 2) {
      // ---- loads
      if (lane == 0) {
        if (helper) {
          int r = N_PRIVATE;
#pragma unroll 1
          for (int k = first + N_PRIVATE * (N_HELP / 4); k < 32; k += N_HELP / 4, r++) {
            const u32 st = r & 3, dst = sb + st * STAGE, bar = FULL + st * 8;
            if (r >= 4) bar_wait(EMPTY + st * 8, ((r >> 2) - 1) & 1, budget);
            bar_expect(bar, STAGE);
            tma_load(dst, &mb, 0, row0 + k * 64, bar, POL_NORMAL);
            tma_load(dst + 8192, &mb, 64, row0 + k * 64, bar, POL_NORMAL);
            tma_load(dst + 16384, &mc, 0, row0 + k * 64, bar, POL_NORMAL);
            tma_load(dst + 24576, &mc, 64, row0 + k * 64, bar, POL_NORMAL);
          }
        } else {
#pragma unroll 1
          for (u32 k = N_PRIVATE; k < 32; k++) {
            const u32 st = k & 3, dst = sb + st * STAGE, bar = FULL + st * 8, slot = k % 6;
            if (k >= 6) bar_wait(XFREE + slot * 8, (k / 6 - 1) & 1, budget);
            if (k >= 4) bar_wait(EMPTY + st * 8, ((k >> 2) - 1) & 1, budget);
            bar_expect(bar, STAGE + 8192);
            tma_load(sb + OFF_X + slot * 8192, &mx, head * 64, row0 + k * 64, bar, POL_FIRST);
#pragma unroll
            for (int i = 0; i < 4 / CLUSTER_N; i++) {
              const int box = rank + i * CLUSTER_N;
              tma_multi(dst + box * 8192, box < 2 ? &mb : &mc, (box & 1) * 64, row0 + k * 64, bar);
            }
          }
        }
      }
    } else if (warp == 3) {
      // ---- stores, two in flight
      if (lane == 0 && !helper) {
        bulk_prefetch(raw + row0 * 24 + 12288 + head * 1536, 6144, POL_NORMAL);
        asm volatile("prefetch.tensormap [%0];" :: "l"(&my) : "memory");
#pragma unroll 1
        for (u32 k = 0; k < 32; k++) {
          const u32 slot = k % 6;
          bar_wait(YFULL + slot * 8, (k / 6) & 1, budget);
          asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
          asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2}], [%3], %4;"
                       :: "l"(&my), "r"(head * 64), "r"(row0 + k * 64), "r"(sb + OFF_X + slot * 8192),
                          "l"(POL_NORMAL) : "memory");
          asm volatile("cp.async.bulk.commit_group;" ::: "memory");
          if (k >= 1 && k <= 26) {
            asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
            bar_arrive(XFREE + (slot ? slot - 1 : 5) * 8);
          }
        }
        asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
      }
    } else if (!helper) {
      // ---- tables of steps and decays. The true state is the stored one times 2^-lag.
      // A half-warp takes a chunk, and a lane four tokens.
      const int l = lane & 15, upper = lane >> 4, j = l >> 1;
      const u32 ea = sb + OFF_E + l * 32;
      const u32 wa = sb + ((j >> 2) * 16 + (l & 1) * 8 + (j & 3)) * 4;
#pragma unroll 1
      for (int k0 = 2 * warp; k0 < 32; k0 += 4) {
        const int k = k0 + upper;
        const float t0 = softplus4(r0), t1 = softplus4(r1), t2 = softplus4(r2), t3 = softplus4(r3);
        if (k0 + 4 < 32) {
          rp += 6144;
          r0 = ldg(rp); r1 = ldg(rp + 24); r2 = ldg(rp + 48); r3 = ldg(rp + 72);
        }
        const double s0 = (double)t0, s1 = s0 + (double)t1, s2 = s1 + (double)t2;
        double s = s2 + (double)t3;
#pragma unroll
        for (int o = 1; o < 16; o <<= 1) {
          const double v = __shfl_up_sync(0xffffffffu, s, o, 16);
          if (l >= o) s += v;
        }
        double before = __shfl_up_sync(0xffffffffu, s, 1, 16);
        const float e3 = __fmul_rn((float)s, 1.4426950408889634f);
        const float total_lo = __shfl_sync(0xffffffffu, e3, 15);
        const float total = __shfl_sync(0xffffffffu, e3, lane | 15);
        const float edge = __shfl_sync(0xffffffffu, e3, lane | 3);
        if (l == 0) before = 0.0;
        const float e0 = __fmul_rn((float)(before + s0), 1.4426950408889634f);
        const float e1 = __fmul_rn((float)(before + s1), 1.4426950408889634f);
        const float e2 = __fmul_rn((float)(before + s2), 1.4426950408889634f);
        const u32 at = wa + k * 128;
        asm volatile("st.shared.v4.f32 [%0], {%1,%2,%3,%4};" :: "r"(ea + k * 512), "f"(e0), "f"(e1), "f"(t0), "f"(t1) : "memory");
        asm volatile("st.shared.v4.f32 [%0], {%1,%2,%3,%4};" :: "r"(ea + k * 512 + 16), "f"(e2), "f"(e3), "f"(t2), "f"(t3) : "memory");
        sts1(at + OFF_F, pack(t0 * ex2(__fsub_rn(e0, edge)), t1 * ex2(__fsub_rn(e1, edge))));
        sts1(at + OFF_F + 16, pack(t2 * ex2(__fsub_rn(e2, edge)), t3 * ex2(__fsub_rn(e3, edge))));
        const u32 ma = sb + OFF_M + k * 32;
        float lag = 0.f;
        if (k0 > 0) {
          bar_wait(TAB + (k0 - 1) * 8, 0, budget);
          lag = lds1(sb + OFF_M + k0 * 32 - 12);
        }
        const float due_lo = lag + total_lo;
        if (upper) lag = due_lo < (float)LAZY_BITS ? due_lo : 0.f;
        const float due = lag + total;
        const bool defer = due < (float)LAZY_BITS;
        const float after = defer ? due : 0.f, kept = defer ? 1.f : ex2(-due);
        sts1(at + OFF_W, pack(t0 * ex2(__fsub_rn(e0, total) + after), t1 * ex2(__fsub_rn(e1, total) + after)));
        sts1(at + OFF_W + 16, pack(t2 * ex2(__fsub_rn(e2, total) + after), t3 * ex2(__fsub_rn(e3, total) + after)));
        sts1(at + OFF_D, pack(ex2(-e0 - lag), ex2(-e1 - lag)));
        sts1(at + OFF_D + 16, pack(ex2(-e2 - lag), ex2(-e3 - lag)));
        if ((l & 3) == 3) sts1(ma + (l >> 2) * 4, __float_as_uint(e3));
        if (l == 0) asm volatile("st.shared.v2.f32 [%0], {%1,%2};" :: "r"(ma + 16), "f"(kept), "f"(after) : "memory");
        __syncwarp();
        bar_arrive_if(TAB + k * 8, l == 0);
      }
    }
  } else if (warp < 12) {
    // ---- scores: two warpgroups take turns, each with a tile of its own
    asm volatile("setmaxnreg.dec.sync.aligned.u32 104;");
    cluster_wait();
    const int s = (warp >> 2) - 1;
    int epoch;
    asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(epoch) : "l"(epochs + blockIdx.x) : "memory");
    int* fl = flags + (batch * 4 + w) * 32;
    uint4* gp = grams + (size_t)batch * 32 * 512 + w * 128 + lane;
    u32 q[16];
    float acc[32];
#pragma unroll
    for (int i = 0; i < 16; i++) q[i] = 0;
#pragma unroll
    for (int i = 0; i < 32; i++) acc[i] = 0.f;
    pin(acc);
    if (helper) {
      int r = s;
#pragma unroll 1
      for (int k = first + s * (N_HELP / 4); k < 32; k += N_HELP / 2, r += 2) {
        const u32 st = r & 3;
        bar_wait(FULL + st * 8, (r >> 2) & 1, budget);
        __syncwarp();
        gram(sb + st * STAGE, acc, q);
        bar_arrive_if(EMPTY + st * 8, lane == 0);
#pragma unroll
        for (int jb = 0; jb < 4; jb++)
          if (jb <= w) gp[k * 512 + jb * 32] = make_uint4(q[4 * jb], q[4 * jb + 1], q[4 * jb + 2], q[4 * jb + 3]);
        __syncwarp();
        if (lane == 0) asm volatile("st.release.gpu.global.s32 [%0], %1;" :: "l"(fl + k), "r"(epoch + 1) : "memory");
        __syncwarp();
      }
    } else {
      const int g = lane >> 2, t = lane & 3, m = lane >> 3, r = lane & 7;
      const int row = 16 * w + g;
      const u32 sa = sb + OFF_S + s * 8192 + (16 * w + (m & 1) * 8 + r) * 128 + (((m >> 1) ^ r) << 4);
      const u32 era = sb + OFF_E + (row >> 1) * 16 + (row & 1) * 4, eca = sb + OFF_E + (8 * w + t) * 16;
      // The products read two blocks above the diagonal, which stay zero.
      if (!(w & 1)) stsm(sa ^ ((w + 1) << 5), 0u, 0u, 0u, 0u);
      u32 ready = 0;
#pragma unroll 1
      for (u32 k = s; k < 32; k += 2) {
        const u32 st = k & 3, phase = (k >> 2) & 1;
        if (k < N_LOCAL) {
          bar_wait(FULL + st * 8, phase, budget);
          __syncwarp();
          gram(sb + st * STAGE, acc, q);
        } else {
          int tries = 0;
          while (!((ready >> k) & 1)) {
            int v;
            asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(v) : "l"(fl + lane) : "memory");
            ready = __ballot_sync(0xffffffffu, v == epoch + 1);
            if (++tries > (1 << 21)) { budget = 0; ready = 0xffffffffu; }
          }
          __syncwarp();
#pragma unroll
          for (int jb = 0; jb < 4; jb++)
            asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.cg.v4.u32 {%0,%1,%2,%3}, [%4]; }"
                         : "+r"(q[4 * jb]), "+r"(q[4 * jb + 1]), "+r"(q[4 * jb + 2]), "+r"(q[4 * jb + 3])
                         : "l"(gp + k * 512 + jb * 32), "r"((int)(jb <= w)) : "memory");
        }
        bar_wait(TAB + k * 8, 0, budget);
        const float elo = lds1(era + k * 512), ehi = lds1(era + k * 512 + 64);
        const float4 fa = lds4(eca + k * 512), fb = lds4(eca + k * 512 + 64), mm = lds4(sb + OFF_M + k * 32);
        u32 cf[8];
        asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(cf[0]), "=r"(cf[1]), "=r"(cf[2]), "=r"(cf[3])
                     : "r"(sb + OFF_F + k * 128 + t * 16) : "memory");
        asm volatile("ld.shared.v2.u32 {%0,%1}, [%2];" : "=r"(cf[4]), "=r"(cf[5])
                     : "r"(sb + OFF_F + k * 128 + t * 16 + 64) : "memory");
        cf[6] = 0; cf[7] = 0;
        const float v0 = fa.z * ex2(fa.x - elo), v1 = fa.w * ex2(fa.y - elo);
        const float v2 = fb.z * ex2(fb.x - ehi), v3 = fb.w * ex2(fb.y - ehi);
        const u32 dg0 = pack(2 * t <= g ? v0 : 0.f, 2 * t < g ? v1 : 0.f);
        const u32 dg1 = pack(fa.z * ex2(fa.x - ehi), fa.w * ex2(fa.y - ehi));
        const u32 dg3 = pack(2 * t <= g ? v2 : 0.f, 2 * t < g ? v3 : 0.f);
#pragma unroll
        for (int jb = 0; jb < 4; jb++) {
          if (jb < 3 && jb < w) {
            // Below the diagonal the decay splits at the block's last column, into two factors of at most one.
            const float edge = jb == 0 ? mm.x : jb == 1 ? mm.y : mm.z;
            const u32 rl = twice(ex2(edge - elo)), rh = twice(ex2(edge - ehi));
#pragma unroll
            for (int i = 0; i < 4; i++) q[4 * jb + i] = mul2(q[4 * jb + i], mul2(cf[2 * jb + (i >> 1)], (i & 1) ? rh : rl));
          } else if (jb == w) {
            q[4 * jb] = mul2(q[4 * jb], dg0);
            q[4 * jb + 1] = mul2(q[4 * jb + 1], dg1);
            q[4 * jb + 2] = mul2(q[4 * jb + 2], 0u);
            q[4 * jb + 3] = mul2(q[4 * jb + 3], dg3);
          }
        }
        if (k >= 2) bar_wait(YFULL + ((k - 2) % 6) * 8, ((k - 2) / 6) & 1, budget);
        __syncwarp();
        const u32 landed = bar_test(FULL + st * 8, phase);
#pragma unroll
        for (int jb = 0; jb < 4; jb++)
          if (jb <= w) stsm(sa ^ (jb << 5), q[4 * jb], q[4 * jb + 1], q[4 * jb + 2], q[4 * jb + 3]);
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        if (!landed) bar_wait(FULL + st * 8, phase, budget);
        __syncwarp();
        bar_arrive_if(READY + st * 8, lane == 0);
      }
    }
    asm volatile("bar.sync 1, 256;" ::: "memory");
    if (tid == 128) epochs[blockIdx.x] = epoch + 1;
  } else {
    // ---- the state and the output
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    cluster_wait();
    if (!helper) {
      const int t = lane & 3, m = lane >> 3, r = lane & 7;
      const u32 xo = sb + OFF_X + ((m >> 1) * 8 + r) * 128 + (((2 * w + (m & 1)) ^ r) << 4);
      const u32 to = sb + t * 16;
      u32 remote;
      asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(EMPTY), "r"(lane % CLUSTER_N));
      float H0[32], H1[32], Yi[32], Z0[16], Z1[16];
      u32 h0[16], x[16], ww[8];
#pragma unroll
      for (int i = 0; i < 32; i++) { H0[i] = 0.f; H1[i] = 0.f; Yi[i] = 0.f; }
#pragma unroll
      for (int i = 0; i < 16; i++) { h0[i] = 0; Z0[i] = 0.f; Z1[i] = 0.f; }
      pin(H0); pin(H1); pin(Yi); pin(Z0); pin(Z1); pin(h0);
      bar_wait(READY, 0, budget);
      __syncwarp();
      load_x(x, xo);
      load_factors(ww, to + OFF_W);
      float kept = lds1(sb + OFF_M + 16);
      u32 slot = 0;
#pragma unroll 1
      for (int k0 = 0; k0 < 32; k0 += UNROLL_N) {
#pragma unroll
        for (int u = 0; u < UNROLL_N; u++) {
          const int k = k0 + u;
          const u32 so = (k & 3) * STAGE;
          const u64 dc = desc_k(sb + so + OFF_C), db = desc_mn(sb + so), ds = desc_k(sb + OFF_S + (k & 1) * 8192);
          u32 h1[16], xw[16], dd[8], out[16];

          // The first half times c. Under it: the second half's conversion.
          wg_fence();
#pragma unroll
          for (int kk = 0; kk < 4; kk++)
            mma_rs64(Yi, h0[4 * kk], h0[4 * kk + 1], h0[4 * kk + 2], h0[4 * kk + 3], dc + kk * 2, kk > 0);
          wg_commit();
          if (u > 0) { wg_wait<1>(); pin(H1); }
          bar_remote_if(remote + ((k - 1) & 3) * 8, lane < CLUSTER_N && k >= 1 && k <= 28);
#pragma unroll
          for (int i = 0; i < 16; i++) h1[i] = pack(H1[2 * i], H1[2 * i + 1]);

          // The second half times c, and x times the scores. Under them: the scaling of x and of the state.
          wg_fence();
#pragma unroll
          for (int kk = 0; kk < 4; kk++)
            mma_rs64(Yi, h1[4 * kk], h1[4 * kk + 1], h1[4 * kk + 2], h1[4 * kk + 3], dc + 512 + kk * 2, 1);
          wg_commit();
#if SCALE_FIRST
#pragma unroll
          for (int i = 0; i < 16; i++) xw[i] = mul2(x[i], ww[i >> 1]);
#endif
          wg_fence();
#pragma unroll
          for (int kk = 0; kk < 4; kk++) {
            mma_rs32(Z1, x[4 * kk], x[4 * kk + 1], x[4 * kk + 2], x[4 * kk + 3], ds + 256 + kk * 2, kk > 0);
            if (kk < 2) mma_rs32(Z0, x[4 * kk], x[4 * kk + 1], x[4 * kk + 2], x[4 * kk + 3], ds + kk * 2, kk > 0);
          }
          wg_commit();
          load_factors(dd, to + OFF_D + k * 128);
#if !SCALE_FIRST
#pragma unroll
          for (int i = 0; i < 16; i++) xw[i] = mul2(x[i], ww[i >> 1]);
#endif
          if (__any_sync(0xffffffffu, kept != 1.f)) {
#pragma unroll
            for (int i = 0; i < 32; i++) { H0[i] *= kept; H1[i] *= kept; }
            pin(H0); pin(H1);
          }
          pin(H0); pin(H1);

          // The updates of both halves. Under them: y, the next chunk's loads, and the first half's conversion.
          update(H0, xw, db);
#if !EARLY_Y
          update(H1, xw, db + 512);
#endif
          const int next = k < 31 ? k + 1 : 31;
          const u32 landed = bar_test(READY + (next & 3) * 8, (next >> 2) & 1);
          wg_wait<EARLY_Y ? 2 : 3>();
          pin(Yi);
#pragma unroll
          for (int i = 0; i < 16; i++) out[i] = pack(Yi[2 * i], Yi[2 * i + 1]);
          wg_wait<EARLY_Y ? 1 : 2>();
          pin(Z0); pin(Z1);
#pragma unroll
          for (int i = 0; i < 8; i++) out[i] = fma2(out[i], dd[i >> 1], pack(Z0[2 * i], Z0[2 * i + 1]));
#pragma unroll
          for (int kk = 0; kk < 2; kk++)
            stsm_t(xo + slot * 8192 + kk * 2048, out[4 * kk], out[4 * kk + 1], out[4 * kk + 2], out[4 * kk + 3]);
#if EARLY_Y
          update(H1, xw, db + 512);
#endif
#pragma unroll
          for (int i = 0; i < 8; i++) out[8 + i] = fma2(out[8 + i], dd[4 + (i >> 1)], pack(Z1[2 * i], Z1[2 * i + 1]));
#pragma unroll
          for (int kk = 2; kk < 4; kk++)
            stsm_t(xo + slot * 8192 + kk * 2048, out[4 * kk], out[4 * kk + 1], out[4 * kk + 2], out[4 * kk + 3]);
          __syncwarp();
          bar_arrive_if(YFULL + slot * 8, lane == 0);
          slot = slot == 5 ? 0 : slot + 1;
          if (__any_sync(0xffffffffu, !landed)) {
            bar_wait(READY + (next & 3) * 8, (next >> 2) & 1, budget);
            __syncwarp();
          }
          load_x(x, xo + slot * 8192);
          load_factors(ww, to + OFF_W + next * 128);
          kept = lds1(sb + OFF_M + next * 32 + 16);
          wg_wait<1>();
          pin(H0);
#pragma unroll
          for (int i = 0; i < 16; i++) h0[i] = pack(H0[2 * i], H0[2 * i + 1]);
        }
        wg_wait<0>();
        pin(H1);
      }
    }
  }
  if (budget <= 0) __trap();
}
"""
)

module = native.cuda(
    SOURCE,
    CLUSTER_N=CLUSTER_N,
    UNROLL_N=UNROLL_N,
    EARLY_Y=EARLY_Y,
    SCALE_FIRST=SCALE_FIRST,
    N_LOCAL=N_LOCAL,
    N_PRIVATE=N_PRIVATE,
    FIRST_X=FIRST_X,
    LAZY_BITS=LAZY_BITS,
    N_HELP=N_HELP,
)


def _map(tensor, width):
    return cu.cuTensorMapEncodeTiled(
        cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        2,
        tensor.data_ptr(),
        [cu.cuuint64_t(width), cu.cuuint64_t(8192)],
        [cu.cuuint64_t(width * 2)],
        [cu.cuuint32_t(64), cu.cuuint32_t(64)],
        [cu.cuuint32_t(1)] * 2,
        cu.CUtensorMapInterleave(0),
        cu.CUtensorMapSwizzle(3),
        cu.CUtensorMapL2promotion(2),
        cu.CUtensorMapFloatOOBfill(0),
    )[1]


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.scratch = None

    def forward(self, x, raw_steps, b, c):
        if self.scratch is None:
            self.scratch = (
                torch.empty(128 * 2048, dtype=torch.int32, device=x.device),
                torch.zeros(512, dtype=torch.int32, device=x.device),
                torch.zeros(128, dtype=torch.int32, device=x.device),
            )
        grams, flags, epochs = self.scratch
        y = torch.empty_like(x)
        module.scan[96 + N_HELP, 512, 230912](
            raw_steps, x, b, c, grams, flags, epochs, _map(x, 1536), _map(b, 128), _map(c, 128), _map(y, 1536)
        )
        return y
