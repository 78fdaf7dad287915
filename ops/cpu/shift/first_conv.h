// One thread's view of a block's first convolution, with its batch-norm folded in:
//   `compute`   mid = relu(w x + b), for one tile of a few samples
//   `backward`  dx += w' dmid;  dw += sum over the pixels of dmid x';  db += sum of dmid
//
// x and dx are NCHW, and mid_tile.h has the layout of a tile. Each of its segments is one GEMM. Under a
// stride, the pixels of x that a segment reads are first gathered, so that the GEMM has whole vectors.
#pragma once

#include "batch_norm.h"
#include "mid_tile.h"

namespace lit_shift::cpu {

class FirstConv {
 public:
  FirstConv(const Block&, const FoldedConvBn&, const MidTiles&, Index chunk, Prefetch&);

  // Computes relu(w x + b) over the tile, and returns the second convolution's input rows.
  const InputRows& compute(const MidTile&, Index first, Index samples);

  // Adds one segment's share to dx, dw and db. `grad` is laid out as the buffer of `compute`.
  void backward(const MidTile::Segment&, Index first, Index samples, float* grad, float* dx,
                double* dw, double* db);

  // The first input channel that a segment is computed from.
  Index first_input(const MidTile::Segment& segment) const {
    return segment.channel / (shape_.mid / shape_.groups) * depth_;
  }

 private:
  void find_inputs(const MidTile::Segment&, Index first, Index samples);
  void find_outputs(const MidTile::Segment&, Index samples, float* buffer);
  float* gathered(Index s, Index k) const { return gathered_.at((s * depth_ + k) * pixels_); }

  const BlockShape& shape_;
  const MicroKernels& kernels_ = micro(shape_);
  const Index depth_, pixels_, size_;
  const float* x_;
  const FoldedConvBn& folded_;
  Prefetch& prefetch_;
  Workspace<float> buffer_, gathered_;
  InputRows inputs_, rows_;
  OutputRows outputs_, input_grads_;
};

}  // namespace lit_shift::cpu
