// The micro-kernels: every vectorised loop, built once per instruction set and reached through
// one table. They see rows of floats, so a shift is nothing but a row pointer.
#pragma once

#include <algorithm>
#include <vector>

#include "../../shift_operands.h"
#include "../lines.h"
#include "network.h"
#include "nhwc.h"
#include "wta.h"

namespace lit_shift::cpu {

// Memory that will be needed next. The GEMMs ask for up to a cache line of it for each step
// of their inner loops, so that the loads overlap with arithmetic instead of following it.
class Prefetch {
 public:
  struct Cursor {
    std::uintptr_t address, step;

    void advance(int lines = 1) {
      for (; lines; --lines, address += step) __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    }
  };

  void clear() { ranges_.clear(), next_ = 0, step_ = kLineWords; }
  void add(const float* begin, Index size) { ranges_.push_back({begin, size}); }
  void add_first(const float* begin, Index size) { ranges_.insert(ranges_.begin() + next_, {begin, size}); }

  // Slows `lines_for` down, to last for about so many steps: a burst would hold up the loop's own loads.
  // `size` floats are yet to be added.
  void spread_over(Index steps, Index size = 0) {
    for (const Range& range : ranges_) size += range.size;
    step_ = std::clamp<Index>(ceil_div(size, steps + 1), 1, kLineWords);
  }

  Index lines_for(Index steps) const { return ceil_div(steps * step_, kLineWords); }

  // Asks for so many lines at once, which may run past a range's end.
  void fetch(Index lines) {
    if (next_ == ranges_.size()) return;
    Range& range = ranges_[next_];
    Cursor cursor{reinterpret_cast<std::uintptr_t>(range.begin), kLineWords * sizeof(float)};
    _Pragma("GCC unroll 1") for (Index line = 0; line < lines; ++line) cursor.advance();
    if ((range.size -= lines * kLineWords) > 0) range.begin += lines * kLineWords;
    else ++next_;
  }

  // A cursor over the next `lines` cache lines, which may run past a range's end. With nothing to
  // fetch it rests on `idle`, which spares the loop a branch.
  static Cursor take(Prefetch* from, Index lines, const void* idle) {
    if (!from || from->next_ == from->ranges_.size())
      return {reinterpret_cast<std::uintptr_t>(idle), 0};
    Range& range = from->ranges_[from->next_];
    const Cursor cursor{reinterpret_cast<std::uintptr_t>(range.begin), 64};
    if ((range.size -= lines * 16) > 0) range.begin += lines * 16;
    else ++from->next_;
    return cursor;
  }

 private:
  struct Range {
    const float* begin;
    Index size;
  };
  std::vector<Range> ranges_;
  std::size_t next_ = 0;
  Index step_ = kLineWords;  // floats
};

// v = bias[m] + sum_k weight[m*row_stride + k*depth_stride] * src[k][p], for m < rows and p < pixels.
// Then, in this order: ReLU; ReLU's backward pass, which is zero where relu_out[m][p] <= 0; add
// dst[m][p]; store to dst[m][p].
struct GemmArgs {
  const float* weight;
  Index row_stride, depth_stride;
  Index rows, depth, pixels;
  const float* const* src;
  float* const* dst;
  Prefetch* prefetch = nullptr;
  const float* bias = nullptr;
  bool relu = false;
  const float* const* relu_out = nullptr;
  bool accumulate = false;                        // every row adds to dst ...
  const unsigned char* accumulate_row = nullptr;  // ... or only the flagged ones
};

// out[i*b_rows + j] += sum_s sum_p a[s*a_rows + i][p] * b[s*b_rows + j][p].
struct WeightGradArgs {
  const float* const* a;
  const float* const* b;
  Index a_rows, b_rows, samples, pixels;
  double* out;
  Prefetch* prefetch = nullptr;
  bool lower = false;  // only j <= i is needed; entries above the diagonal hold anything
};

struct MicroKernels {
  void (*gemm)(const GemmArgs&);
  void (*weight_grad)(const WeightGradArgs&);

  // out[r] += sum_s sum_p table[s*rows + r][p]
  void (*sum_rows)(const float* const* table, Index samples, Index rows, Index pixels, double* out);
  // sum (x - mean)^2
  double (*squared_deviations)(const float* x, Index n, float mean);
  // out = x - mean
  void (*subtract_mean)(const float* x, Index n, float mean, float* out);
  // out = scale*z + shift + residual, then the ReLU if wanted; residual may be null, and out may be z
  void (*bn_add)(const float* z, Index n, float scale, float shift, const float* residual, bool relu, float* out);

  // ReLU's gradient: dy = grad, zeroed where out <= 0; out is null without a ReLU, and dy may be grad
  void (*relu_grad)(const float* grad, const float* out, Index n, float* dy);
  // The same, and sums = {sum dy, sum dy*(z - mean)}
  void (*bn_grad_sums)(const float* grad, const float* out, const float* z, Index n, float mean,
                       float* dy, double* sums);
  // dz = dy_scale*dy + z_scale*(z - mean) + offset
  void (*bn_grad)(const float* dy, const float* z, Index n, BnGradCoefficients, float* dz);

  // Copies the grid's pixels out of rows `pitch` floats apart; the transpose adds them to a plane.
  void (*subsample)(const float* x, Grid, Index pitch, float* out, Index out_pitch);
  void (*subsample_grad)(const float* values, Index values_pitch, Grid, Index pitch, float* x);
  // 3x3 average, stride 2, zero padding 1, and its transpose
  void (*pool)(const float* x, Grid, float* out);
  void (*pool_grad)(const float* dy, Grid, float* dx);

  NhwcKernels nhwc;
  WtaKernels wta;
};

// The table of the instruction set in use.
const MicroKernels& micro();

// The same, with GEMMs that round their factors to bfloat16 if the block allows it and that is faster.
const MicroKernels& micro(const BlockShape&);

// One of the calling thread's three buffers, on a cache line. It lasts until the slot is next asked for.
float* thread_scratch(Index slot, Index size);

namespace baseline { extern const MicroKernels kMicro; }
namespace avx2 { extern const MicroKernels kMicro; }
namespace avx512 { extern const MicroKernels kMicro; }
namespace avx512_bf16 { MicroKernels rounding_micro(); }

}  // namespace lit_shift::cpu
