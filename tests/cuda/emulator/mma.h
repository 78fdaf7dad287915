// WMMA's 16x16x16 product. A fragment's layout is opaque to kernels, so ours is the simplest: lane l
// owns eight sums, from column l%2*8 of row l/2, and loads the operands that those need.
#pragma once

#include "cuda_bf16.h"
#include "cuda_fp16.h"
#include "cuda_runtime.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };

template <class Use, int M, int N, int K, class T, class Order = void>
struct fragment {
  static_assert(M == 16 && N == 16 && K == 16);
  static constexpr int kRows = std::is_same_v<Use, matrix_b> ? 16 : 1;
  static constexpr int kColumns = std::is_same_v<Use, matrix_a> ? 16 : 8;
  float values[kRows][kColumns];

  static int row() { return kRows == 1 ? threadIdx.x % 32 / 2 : 0; }
  static int column() { return kColumns == 8 ? threadIdx.x % 2 * 8 : 0; }
};

using Sums = fragment<accumulator, 16, 16, 16, float>;

inline float value_of(__nv_bfloat16 x) { return __bfloat162float(x); }
inline float value_of(__half x) { return __half2float(x); }

// The exchange stands for the whole warp having to take part.
template <class T>
void check(const T* tile, unsigned pitch) {
  const auto address = reinterpret_cast<std::uintptr_t>(tile);
  if (address % 32 || pitch * sizeof(T) % 16) emulator::fail("a WMMA tile is misaligned");
  if (__shfl_xor_sync(0xffffffff, address, 1) != address) emulator::fail("lanes name different WMMA tiles");
}

inline void fill_fragment(Sums& sums, float value) {
  for (float& sum : sums.values[0]) sum = value;
}

template <class Use, class T, class Order>
void load_matrix_sync(fragment<Use, 16, 16, 16, T, Order>& f, const T* tile, unsigned pitch) {
  check(tile, pitch);
  for (int i = 0, r = f.row(); i < f.kRows; ++i, ++r)
    for (int j = 0, c = f.column(); j < f.kColumns; ++j, ++c)
      f.values[i][j] = value_of(tile[std::is_same_v<Order, row_major> ? r * pitch + c : c * pitch + r]);
}

template <class A, class B>
void mma_sync(Sums& out, const A& a, const B& b, const Sums& in) {
  for (int j = 0; j < 8; ++j) {
    float sum = in.values[0][j];
    for (int k = 0; k < 16; ++k) sum += a.values[0][k] * b.values[k][j];
    out.values[0][j] = sum;
  }
}

inline void store_matrix_sync(float* tile, const Sums& sums, unsigned pitch, layout_t) {
  check(tile, pitch);
  for (int j = 0; j < 8; ++j) tile[sums.row() * pitch + sums.column() + j] = sums.values[0][j];
}

}  // namespace nvcuda::wmma
