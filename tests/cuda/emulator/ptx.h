// Stands in for ops/cuda/ptx.cuh. Memory is touched here, where the sanitizer sees it.
#pragma once

#include "cuda_bf16.h"
#include "cuda_fp16.h"
#include "cuda_runtime.h"

namespace emulator {

void start_copy(void* to, const void* data, int bytes);
void commit_copies();
void finish_copies(int pending);

inline void needs_sm80() {
  if (architecture < 80) fail("sm_75 lacks this instruction");
}

template <int kBytes>
struct alignas(kBytes) Bytes {
  unsigned char values[kBytes];
};

}  // namespace emulator

namespace lit_shift::cuda::ptx {

inline int architecture() { return emulator::architecture; }

template <int kBytes>
void cp_async(void* to, const void* from, int size) {
  emulator::needs_sm80();
  using Data = emulator::Bytes<kBytes>;
  Data data{}, spoiled;
  if (size) data = *static_cast<const Data*>(from);
  for (auto& byte : spoiled.values) byte = 0xff;
  *static_cast<Data*>(to) = spoiled;
  emulator::start_copy(to, &data, kBytes);
}

inline void cp_async_commit_group() { emulator::needs_sm80(), emulator::commit_copies(); }

template <int kPending>
void cp_async_wait_group() {
  emulator::needs_sm80(), emulator::finish_copies(kPending);
}

inline void griddepcontrol_launch_dependents() {}
inline void griddepcontrol_wait() { ++emulator::waits; }

template <auto convert>
unsigned cvt_relu(float high, float low) {
  emulator::needs_sm80();
  return unsigned(convert(high < 0 ? 0 : high).bits) << 16 | convert(low < 0 ? 0 : low).bits;
}
inline constexpr auto cvt_relu_f16x2 = cvt_relu<__float2half>, cvt_relu_bf16x2 = cvt_relu<__float2bfloat16>;

inline unsigned prmt(unsigned low, unsigned high, unsigned selector) {
  if (selector & 0x8888) emulator::fail("prmt would spread a byte's sign");
  return __byte_perm(low, high, selector);
}

inline void prefetch_l2(const void* place) { *static_cast<const volatile char*>(place); }

void distribute_matrices(unsigned* m, int count, bool transposed, const emulator::Bytes<16>& row);

template <bool kTransposed, int kCount>
void ldmatrix(unsigned (&m)[kCount], const void* row) {
  const auto own = *static_cast<const emulator::Bytes<16>*>(row);
  distribute_matrices(m, kCount, kTransposed, own);
}

void mma_m16n8k16_f16(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1);
void mma_m16n8k16_bf16(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1);
void mma_m16n8k8_tf32(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1);
void mma_m16n8k32_u8(int (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1);
void mma_m16n8k32_s8(int (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1);
void mma_m16n8k8_f16(float (&d)[4], unsigned a0, unsigned a1, unsigned b);
void mma_m8n8k16_u8(int& d0, int& d1, unsigned a, unsigned b);
void mma_m8n8k16_s8(int& d0, int& d1, unsigned a, unsigned b);

}  // namespace lit_shift::cuda::ptx
