// What gemm.cu and weight_grad.cu share: a ring of stages in shared memory, and a warp's accumulator.
//
// A source fills a stage's rows with chunks. `start(slot, pos, channel, wanted, last)` begins a
// copy, some stages ahead of its use; `last` marks a row's last slot, which a spare one follows.
// Once the copy has arrived, the whole warp calls `finish(slot, pos, channel, wanted)`, if the source
// `needs_finish()`. The slot then holds the chunk, or zeros if it was not wanted. The spare slot also
// staggers the rows' banks. `gap()` is the number of empty chunks that the source needs after each sample.
#pragma once

#include "chunks.cuh"

namespace lit_shift::cuda {

constexpr int kTile = 16;  // the side of a warp's smallest product
constexpr int kPanelRows = 96;  // the most rows of a result that one block takes
// A block's warps lie 2 down by 4 across, and each keeps up to so many tiles down.
constexpr int kWarpsAcross = 4, kDown = kPanelRows / kTile / 2;

// sm_75 copies at once, and has room for no more than two stages.
constexpr int stages_on(int architecture, int wanted) { return architecture < 80 ? 2 : wanted; }

// Rows, cut into equal panels of whole tiles.
struct Panels {
  int rows, count, height;

  explicit Panels(Index size)
      : rows(size), count(ceil_div(size, kPanelRows)), height(round_up(ceil_div(size, count), kTile)) {}

  LIT_SHIFT_DEVICE int rows_in(int panel) const { return min(height, rows - panel * height); }
};

// Blocks stay for the whole launch, two to a multiprocessor. Each of `jobs` gets this many,
// which take turns at the tiles of columns.
inline int blocks_for_each_job(Index jobs, Index tiles) {
  return std::clamp<Index>(2 * device_limits().multiprocessors / jobs, 1, std::max<Index>(tiles, 1));
}

// An operand whose rows of kPitch chunks run along the depth. Its tiles are kSpacing rows apart.
template <class T, int kPitch, int kSpacing>
struct KMajorOperand {
  const Chunk* first;

  // {rows 0-7, rows 8-15} of the step's first 16 bytes, and then of its second.
  LIT_SHIFT_DEVICE void load(unsigned (&fragment)[4], int tile, int step) const {
    const int lane = threadIdx.x % kWarp;
    load_matrices(fragment, first + (tile * kSpacing + lane % 16) * kPitch + 2 * step + lane / 16);
  }

  LIT_SHIFT_DEVICE float value(int tile, int row, int k) const {
    return to_float(reinterpret_cast<const T*>(first + (tile * kSpacing + row) * kPitch)[k]);
  }
};

// An operand with a row of kPitch chunks for each step of the depth. Its tiles lie side by side.
template <class T, int kPitch>
struct MnMajorOperand {
  const Chunk* first;

  LIT_SHIFT_DEVICE void load(unsigned (&fragment)[4], int tile, int step) const {
    const int lane = threadIdx.x % kWarp;
    if constexpr (sizeof(T) == 2) {
      const int k = 16 * step + lane / 16 * 8 + lane % 8;
      load_matrices<true>(fragment, first + k * kPitch + 2 * tile + lane / 8 % 2);
    } else {
      LIT_SHIFT_UNROLL for (int i = 0; i < 4; ++i) {
        fragment[i] = __float_as_uint(value(tile, i % 2 * 8 + lane / 4, 8 * step + i / 2 * 4 + lane % 4));
      }
    }
  }

  LIT_SHIFT_DEVICE float value(int tile, int column, int k) const {
    return to_float(reinterpret_cast<const T*>(first + k * kPitch)[tile * kTile + column]);
  }
};

// A warp's kDown x kAcross tiles of sums.
template <class T, int kDown, int kAcross>
struct Accumulator {
  // [.][.][c][2*r + i] is at row 8*r + lane/4 and column 8*c + 2*(lane%4) + i of its tile.
  float sums[kDown][kAcross][2][4] = {};

  // Adds a b^T to the first down x across tiles. A step is 32 bytes of depth.
  template <int kSteps, class A, class B>
  LIT_SHIFT_DEVICE void add(const A& a, int down, const B& b, int across, int steps, bool tf32) {
    if (down <= 0 || across <= 0) return;
    if (!has_mma<T>() || (sizeof(T) == 4 && !tf32)) return add_with_fma(a, down, b, across, steps);
    LIT_SHIFT_UNROLL for (int step = 0; step < kSteps; ++step) {
      if (step >= steps) break;
      unsigned left[4], right[kAcross][4];
      LIT_SHIFT_UNROLL for (int n = 0; n < kAcross; ++n) if (n < across) load(right[n], b, n, step);
      LIT_SHIFT_UNROLL for (int m = 0; m < kDown; ++m) {
        if (m >= down) break;
        load(left, a, m, step);
        LIT_SHIFT_UNROLL for (int n = 0; n < kAcross; ++n) {
          if (n >= across) break;
          mma<T>(sums[m][n][0], left, right[n][0], right[n][2]);
          mma<T>(sums[m][n][1], left, right[n][1], right[n][3]);
        }
      }
    }
  }

 private:
  template <class Operand>
  static LIT_SHIFT_DEVICE void load(unsigned (&fragment)[4], const Operand& from, int tile, int step) {
    from.load(fragment, tile, step);
    if constexpr (sizeof(T) == 4) LIT_SHIFT_UNROLL for (unsigned& word : fragment) word = round_to_tf32(word);
  }

  template <class A, class B>
  LIT_SHIFT_DEVICE void add_with_fma(const A& a, int down, const B& b, int across, int steps) {
    const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
    _Pragma("unroll 1") for (int k = 0; k < steps * 2 * kChunk<T>; ++k) {
      LIT_SHIFT_UNROLL for (int n = 0; n < kAcross; ++n) {
        if (n >= across) break;
        float right[4];
        LIT_SHIFT_UNROLL for (int i = 0; i < 4; ++i) right[i] = b.value(n, i / 2 * 8 + 2 * t + i % 2, k);
        LIT_SHIFT_UNROLL for (int m = 0; m < kDown; ++m) {
          if (m >= down) break;
          const float left[] = {a.value(m, g, k), a.value(m, g + 8, k)};
          LIT_SHIFT_UNROLL for (int i = 0; i < 8; ++i) {
            sums[m][n][i / 4][i % 4] += left[i / 2 % 2] * right[i / 4 * 2 + i % 2];
          }
        }
      }
    }
  }
};

}  // namespace lit_shift::cuda
