// Asynchronous copies and tensor-core products, in one form for sm_75 and later.
//
// Fragments have PTX's layout. With g = lane / 4 and t = lane % 4, and a word of 4 bytes along the
// depth: a = {row g word t, row g+8 word t, row g word t+4, row g+8 word t+4} of A; b0 and b1 are
// words t and t+4 of B's column g; d = {(g, 2t), (g, 2t+1), (g+8, 2t), (g+8, 2t+1)}.
#pragma once

#include "ptx.cuh"

namespace lit_shift::cuda {

LIT_SHIFT_DEVICE bool from_sm80() { return ptx::architecture() >= 80; }

template <int kBytes>
struct alignas(kBytes) Words {
  unsigned words[kBytes / 4];
};

// Starts a copy of 4, 8 or 16 aligned bytes into shared memory. Unless `valid`, it reads nothing
// and writes zeros. After `wait_for_copies` this thread sees them; others do after a barrier.
template <int kBytes = 16>
LIT_SHIFT_DEVICE void copy_async(void* to, const void* from, bool valid = true) {
  using Data = Words<kBytes>;
  if (from_sm80()) ptx::cp_async<kBytes>(to, from, valid ? kBytes : 0);
  else *static_cast<Data*>(to) = valid ? *static_cast<const Data*>(from) : Data{};
}

// Closes a group of copies.
LIT_SHIFT_DEVICE void commit_copies() {
  if (from_sm80()) ptx::cp_async_commit_group();
}

// Until at most the last kPending groups are under way.
template <int kPending = 0>
LIT_SHIFT_DEVICE void wait_for_copies() {
  if (from_sm80()) ptx::cp_async_wait_group<kPending>();
}

// For kernels that are launched kEarly. Before sm_90 both do nothing.
LIT_SHIFT_DEVICE void start_next_kernel() { ptx::griddepcontrol_launch_dependents(); }
LIT_SHIFT_DEVICE void wait_for_previous_kernel() { ptx::griddepcontrol_wait(); }

// For a kernel with nothing to do ahead: only its launch overlaps the previous kernel.
LIT_SHIFT_DEVICE void wait_then_start_next() { wait_for_previous_kernel(), start_next_kernel(); }

// Loads 2 or 4 matrices of 8 rows of 16 bytes. Lane 8*i + r names row r of matrix i, and m[i] gets
// word t of row g. Transposed, it gets the 16-bit values g of rows 2t and 2t+1.
template <bool kTransposed = false, int kCount>
LIT_SHIFT_DEVICE void load_matrices(unsigned (&m)[kCount], const void* row) {
  ptx::ldmatrix<kTransposed>(m, row);
}

// Whether `mma<T>` exists here. sm_75 has float16 and int8 only.
template <class T>
LIT_SHIFT_DEVICE bool has_mma() {
  return from_sm80() || std::is_same_v<T, __half> || sizeof(T) == 1;
}

// d[16 x 8] += A[16 x depth] B[depth x 8], at a depth of 32 bytes. Of a float, TF32's bits count.
template <class T, class Sum>
LIT_SHIFT_DEVICE void mma(Sum (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  if constexpr (std::is_same_v<T, float>) {
    ptx::mma_m16n8k8_tf32(d, a, b0, b1);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    ptx::mma_m16n8k16_bf16(d, a, b0, b1);
  } else if constexpr (std::is_same_v<T, __half>) {
    if (from_sm80()) return ptx::mma_m16n8k16_f16(d, a, b0, b1);
    ptx::mma_m16n8k8_f16(d, a[0], a[1], b0), ptx::mma_m16n8k8_f16(d, a[2], a[3], b1);
  } else if constexpr (std::is_same_v<T, std::int8_t>) {
    if (from_sm80()) return ptx::mma_m16n8k32_s8(d, a, b0, b1);
    ptx::mma_m8n8k16_s8(d[0], d[1], a[0], b0), ptx::mma_m8n8k16_s8(d[2], d[3], a[1], b0);
    ptx::mma_m8n8k16_s8(d[0], d[1], a[2], b1), ptx::mma_m8n8k16_s8(d[2], d[3], a[3], b1);
  } else {
    static_assert(std::is_same_v<T, std::uint8_t>);
    if (from_sm80()) return ptx::mma_m16n8k32_u8(d, a, b0, b1);
    ptx::mma_m8n8k16_u8(d[0], d[1], a[0], b0), ptx::mma_m8n8k16_u8(d[2], d[3], a[1], b0);
    ptx::mma_m8n8k16_u8(d[0], d[1], a[2], b1), ptx::mma_m8n8k16_u8(d[2], d[3], a[3], b1);
  }
}

// Byte i is the one of `table` that nibble i names. The four lowest nibbles must be below 4.
LIT_SHIFT_DEVICE unsigned look_up_bytes(unsigned table, unsigned nibbles) { return ptx::prmt(table, 0, nibbles); }

// A float's bits, such that dropping those that TF32 lacks rounds it to the nearest. NaN stays NaN.
LIT_SHIFT_DEVICE unsigned round_to_tf32(unsigned bits) {
  return bits + (fabsf(__uint_as_float(bits)) < INFINITY ? 0x1000 : 0);
}

// Two floats as a word of 16-bit values, the first one low.
template <class T>
LIT_SHIFT_DEVICE unsigned pack(float low, float high) {
  unsigned word;
  if constexpr (std::is_same_v<T, __half>) {
    const auto pair = __floats2half2_rn(low, high);
    memcpy(&word, &pair, 4);
  } else {
    const auto pair = __floats2bfloat162_rn(low, high);
    memcpy(&word, &pair, 4);
  }
  return word;
}

template <class T>
LIT_SHIFT_DEVICE unsigned pack_relu(float low, float high) {
  if (!from_sm80()) return pack<T>(relu(low), relu(high));
  return std::is_same_v<T, __half> ? ptx::cvt_relu_f16x2(high, low) : ptx::cvt_relu_bf16x2(high, low);
}

// Value i of words that hold values of T.
template <class T>
LIT_SHIFT_DEVICE float value_at(const unsigned* words, int i) {
  if constexpr (sizeof(T) == 4) return __uint_as_float(words[i]);
  else if constexpr (std::is_same_v<T, __half>) return __half2float(__ushort_as_half(words[i / 2] >> i % 2 * 16));
  else return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
}

// Word i of these values, rounded to T.
template <class T>
LIT_SHIFT_DEVICE unsigned word_at(const float* values, int i) {
  if constexpr (sizeof(T) == 4) return __float_as_uint(values[i]);
  else return pack<T>(values[2 * i], values[2 * i + 1]);
}

}  // namespace lit_shift::cuda
