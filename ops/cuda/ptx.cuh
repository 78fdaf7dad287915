// Single PTX instructions, under their own names. Kernels use them through instructions.cuh, which
// knows what each architecture has. tests/cuda/emulator/ptx.h stands in for this file on a CPU.
#pragma once

#include "launch.cuh"

#ifndef __CUDACC__
#include <ptx.h>
#else

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define LIT_SHIFT_FROM_SM80(...) asm volatile(__VA_ARGS__)
#else
#define LIT_SHIFT_FROM_SM80(...) __trap()
#endif

namespace lit_shift::cuda::ptx {

// 75 for sm_75.
LIT_SHIFT_DEVICE constexpr int architecture() {
#ifdef __CUDA_ARCH__
  return __CUDA_ARCH__ / 10;
#else
  return 0;
#endif
}

LIT_SHIFT_DEVICE unsigned shared_address(const void* place) { return __cvta_generic_to_shared(place); }

// Reads `size` bytes, and fills the rest with zeros.
template <int kBytes>
LIT_SHIFT_DEVICE void cp_async(void* to, const void* from, int size) {
  if constexpr (kBytes == 16)
    LIT_SHIFT_FROM_SM80("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                        "l"(from), "r"(size) : "memory");
  else
    LIT_SHIFT_FROM_SM80("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)),
                        "l"(from), "n"(kBytes), "r"(size) : "memory");
}

LIT_SHIFT_DEVICE void cp_async_commit_group() { LIT_SHIFT_FROM_SM80("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
LIT_SHIFT_DEVICE void cp_async_wait_group() {
  LIT_SHIFT_FROM_SM80("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

LIT_SHIFT_DEVICE void griddepcontrol_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

LIT_SHIFT_DEVICE void griddepcontrol_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// These keep NaN.
LIT_SHIFT_DEVICE unsigned cvt_relu_f16x2(float high, float low) {
  unsigned word = 0;
  LIT_SHIFT_FROM_SM80("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

LIT_SHIFT_DEVICE unsigned cvt_relu_bf16x2(float high, float low) {
  unsigned word = 0;
  LIT_SHIFT_FROM_SM80("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

// `__byte_perm`, without its instruction that clears the top bit of each of the selector's nibbles.
LIT_SHIFT_DEVICE unsigned prmt(unsigned low, unsigned high, unsigned selector) {
  unsigned word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(selector));
  return word;
}

LIT_SHIFT_DEVICE void prefetch_l2(const void* place) { asm volatile("prefetch.global.L2 [%0];" ::"l"(place)); }

template <bool kTransposed, int kCount>
LIT_SHIFT_DEVICE void ldmatrix(unsigned (&m)[kCount], const void* row) {
  static_assert(kCount == 2 || kCount == 4);
#define LIT_SHIFT_LDMATRIX(trans)                                                             \
  if constexpr (kCount == 2)                                                                  \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" trans ".shared.b16 {%0, %1}, [%2];"          \
                 : "=r"(m[0]), "=r"(m[1]) : "r"(shared_address(row)) : "memory");             \
  else                                                                                        \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" trans ".shared.b16 {%0, %1, %2, %3}, [%4];"  \
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row))  \
                 : "memory");
  if constexpr (kTransposed) {
    LIT_SHIFT_LDMATRIX(".trans")
  } else {
    LIT_SHIFT_LDMATRIX("")
  }
#undef LIT_SHIFT_LDMATRIX
}

#define LIT_SHIFT_MMA(name, Sum, kind, types)                                                      \
  LIT_SHIFT_DEVICE void name(Sum (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {      \
    LIT_SHIFT_FROM_SM80(                                                                           \
        "mma.sync.aligned." types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+" kind(d[0]), "+" kind(d[1]), "+" kind(d[2]), "+" kind(d[3])                           \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                           \
  }
LIT_SHIFT_MMA(mma_m16n8k16_f16, float, "f", "m16n8k16.row.col.f32.f16.f16.f32")
LIT_SHIFT_MMA(mma_m16n8k16_bf16, float, "f", "m16n8k16.row.col.f32.bf16.bf16.f32")
LIT_SHIFT_MMA(mma_m16n8k8_tf32, float, "f", "m16n8k8.row.col.f32.tf32.tf32.f32")
LIT_SHIFT_MMA(mma_m16n8k32_u8, int, "r", "m16n8k32.row.col.s32.u8.u8.s32")
LIT_SHIFT_MMA(mma_m16n8k32_s8, int, "r", "m16n8k32.row.col.s32.s8.s8.s32")
#undef LIT_SHIFT_MMA

LIT_SHIFT_DEVICE void mma_m16n8k8_f16(float (&d)[4], unsigned a0, unsigned a1, unsigned b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a0), "r"(a1), "r"(b));
}

LIT_SHIFT_DEVICE void mma_m8n8k16_u8(int& d0, int& d1, unsigned a, unsigned b) {
  asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.u8.u8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
               : "+r"(d0), "+r"(d1) : "r"(a), "r"(b));
}

LIT_SHIFT_DEVICE void mma_m8n8k16_s8(int& d0, int& d1, unsigned a, unsigned b) {
  asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
               : "+r"(d0), "+r"(d1) : "r"(a), "r"(b));
}

}  // namespace lit_shift::cuda::ptx
#endif
