// What one group of the second convolution reads: shift(relu(w x + b)), with batch-norm folded into w and b.
// It is computed for a chunk of output pixels at a time. The backward pass computes it again, unless the block
// is so wide that reading it back is faster, and has `saved_mid`.
//
// Both shifts and the stride move to the first convolution's input. Channel shift gives the group a window
// of mid's channels, which lies in at most two groups of the first convolution: its segments, a GEMM each.
// Address shift and the stride pick the row of x for each output pixel, so nothing unread is computed.
//
// Where address shift runs past a plane's end, it reads the neighbouring channel. Such a row "spills": it
// is computed like the others, and then slides by one channel, and the channel that enters is a dot product.
#pragma once

#include "matrices.h"

namespace lit_shift::cpu::nhwc {

// What the threads share.
struct MidPlan {
  struct Segment {
    Index channel, channels;  // of mid
    Index column;             // its place in the window
  };
  struct Window {
    Index channel;  // the first
    Index move;     // address shift's part of the offset, in pixels
    std::vector<Segment> segments;
  };

  MidPlan(const Block&, bool for_backward);

  // Floats that `ShiftedMid` adds to its prefetch, over all groups of so many rows.
  Index saved_size(Index rows) const { return saved.data ? shape.groups * rows * saved.pitch : 0; }

  const BlockShape shape;
  const Index inputs, depth;  // channels in a group: of x, and of mid
  const FoldedConvBn folded;
  std::vector<Window> windows;
  std::vector<Index> pixels;  // for each output pixel, its place in the input's plane
  const MutableRows saved;  // [groups, the batch's output pixels], or null
  const bool computes;
  Index reach = 0;            // the longest move
  PackedWeights forward, backward;  // w' and w, with a slot for each of a window's two segments
  std::vector<float> bias;          // with room to read a vector at its end
};

// One thread's buffers, for up to kChunkRows rows. Rows count over the whole batch's output pixels.
class ShiftedMid {
 public:
  ShiftedMid(const MidPlan&, ConstRows x, Prefetch&);

  ConstRows get(Index group, Index first, Index rows);

  // Where the gradient of `get`'s result belongs, before its ReLU. `backward` adds its share to dx, dw and db.
  MutableRows grad() const { return mid_.at(); }
  void backward(MutableRows dx, float* dw, float* db);

 private:
  struct Spill {
    Index row, channel;  // that enters
    bool at_end;
  };

  void pick_rows(Index first);
  void compute(MutableRows mid);
  Index first_input(Index channel) const { return channel / plan_.depth * plan_.inputs; }

  const MidPlan& plan_;
  const NhwcKernels& kernels_ = kernels(plan_.shape);
  const ConstRows x_;
  Prefetch& prefetch_;
  Matrix inputs_, mid_;
  Index group_ = 0, rows_ = 0;
  std::vector<Index> picks_;
  std::vector<Spill> spills_;
};

}  // namespace lit_shift::cpu::nhwc
