// The float32 sums of a kRows x kColumns tile of a product, spread over a block's registers.
//
// `add` takes kDepth steps from shared memory: a is [kRows][depth], and b is [depth][kColumns], or
// [kColumns][depth] if kTransposed. 16-bit types run on tensor cores, a warp to each 16 columns
// (and half the rows if there are only 64 columns); float32 runs on multiply-adds, since TF32
// would round. Groups are often narrow, so fragments past `rows` or `depth` are skipped.
#pragma once

#include <mma.h>

#include "../launch.cuh"

namespace lit_shift::cuda {

// Rows are padded so that they start in different banks, as far as WMMA's alignment allows.
template <class T>
constexpr int kPad = sizeof(T) == 2 ? 8 : 1;

template <class T, int kRows, int kColumns, int kDepth, bool kTransposed>
struct Staged {
  static constexpr int kPitchA = kDepth + kPad<T>;
  static constexpr int kPitchB = (kTransposed ? kDepth : kColumns) + kPad<T>;
  static constexpr int kPitchC = kColumns + 4;

  union {
    struct {
      T a[kRows][kPitchA];
      T b[kTransposed ? kColumns : kDepth][kPitchB];
    } in;
    float c[kRows][kPitchC];
  };
};

template <class T, int kRows, int kColumns, int kDepth, bool kTransposed>
class Tile {
  static constexpr int kAcross = kColumns / 16, kFragments = kRows / 16 / (kWarps / kAcross);
  using Order = std::conditional_t<kTransposed, nvcuda::wmma::col_major, nvcuda::wmma::row_major>;
  nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, float> sums_[kFragments];

  LIT_SHIFT_DEVICE static int column() { return threadIdx.x / kWarp % kAcross * 16; }
  LIT_SHIFT_DEVICE static int row(int f) {
    return (f * (kWarps / kAcross) + threadIdx.x / kWarp / kAcross) * 16;
  }

 public:
  using Memory = Staged<T, kRows, kColumns, kDepth, kTransposed>;

  LIT_SHIFT_DEVICE Tile() {
    LIT_SHIFT_UNROLL for (int f = 0; f < kFragments; ++f) nvcuda::wmma::fill_fragment(sums_[f], 0.0f);
  }

  LIT_SHIFT_DEVICE void add(const Memory& m, int rows, int columns, int depth) {
    using namespace nvcuda::wmma;
    LIT_SHIFT_UNROLL for (int k = 0; k < kDepth; k += 16) {
      if (k >= depth || column() >= columns) break;
      fragment<matrix_b, 16, 16, 16, T, Order> b;
      load_matrix_sync(b, kTransposed ? &m.in.b[column()][k] : &m.in.b[k][column()], Memory::kPitchB);
      LIT_SHIFT_UNROLL for (int f = 0; f < kFragments; ++f) {
        if (row(f) >= rows) break;
        fragment<matrix_a, 16, 16, 16, T, row_major> a;
        load_matrix_sync(a, &m.in.a[row(f)][k], Memory::kPitchA);
        mma_sync(sums_[f], a, b, sums_[f]);
      }
    }
  }

  LIT_SHIFT_DEVICE void store(Memory& m, int rows) const {
    using namespace nvcuda::wmma;
    LIT_SHIFT_UNROLL for (int f = 0; f < kFragments; ++f) {
      if (row(f) < rows)
        store_matrix_sync(&m.c[row(f)][column()], sums_[f], Memory::kPitchC, mem_row_major);
    }
  }
};

// A warp takes every eighth row, and a lane every 32nd column.
template <int kRows, int kColumns, int kDepth, bool kTransposed>
class Tile<float, kRows, kColumns, kDepth, kTransposed> {
  static constexpr int kDown = kRows / kWarps, kAcross = kColumns / kWarp;
  float sums_[kDown][kAcross] = {};

  LIT_SHIFT_DEVICE static int row(int i) { return i * kWarps + threadIdx.x / kWarp; }
  LIT_SHIFT_DEVICE static int column(int j) { return j * kWarp + threadIdx.x % kWarp; }

 public:
  using Memory = Staged<float, kRows, kColumns, kDepth, kTransposed>;

  LIT_SHIFT_DEVICE void add(const Memory& m, int rows, int, int depth) {
    for (int k = 0; k < depth; ++k) {
      float b[kAcross];
      LIT_SHIFT_UNROLL for (int j = 0; j < kAcross; ++j) {
        b[j] = kTransposed ? m.in.b[column(j)][k] : m.in.b[k][column(j)];
      }
      LIT_SHIFT_UNROLL for (int i = 0; i < kDown; ++i) {
        if (i * kWarps >= rows) break;
        const float a = m.in.a[row(i)][k];
        LIT_SHIFT_UNROLL for (int j = 0; j < kAcross; ++j) sums_[i][j] += a * b[j];
      }
    }
  }

  LIT_SHIFT_DEVICE void store(Memory& m, int) const {
    LIT_SHIFT_UNROLL for (int i = 0; i < kDown; ++i) {
      LIT_SHIFT_UNROLL for (int j = 0; j < kAcross; ++j) m.c[row(i)][column(j)] = sums_[i][j];
    }
  }
};

}  // namespace lit_shift::cuda
