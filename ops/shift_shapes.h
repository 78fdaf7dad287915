// The sizes of the shift ops, free of torch types and of any one device.
//
// Activations are contiguous NCHW. A plane is one channel of one sample, P = H*W pixels. A shift is one
// offset per channel: channel c of the shifted map is the P values that start at c*P + offsets[c],
// modulo the sample's length C*P. In a matrix product, `depth` is BLAS's k.
#pragma once

#include "index.h"

namespace lit_shift {

// A plane and the grid that a stride samples from it, starting at its first pixel.
struct Grid {
  Index height, width, stride;

  constexpr Index pixels() const { return height * width; }
  constexpr Index out_height() const { return ceil_div(height, stride); }
  constexpr Index out_width() const { return ceil_div(width, stride); }
  constexpr Index out_pixels() const { return out_height() * out_width(); }
};

// What a GPU needs to know of channel c. For the shift: shifted channel c starts at `pixel` of `channel`.
// For its transpose: unshifted channel c is read by the readers [first_reader, end_reader).
struct alignas(16) ChannelPlan {
  std::int32_t channel, pixel, first_reader, end_reader;
};

// Each pixel p in [begin, end) of an unshifted channel is pixel p + offset of this shifted channel.
// A pixel may have any number of readers, and the transposed shift gathers from them without atomics.
struct alignas(16) Reader {
  std::int32_t channel, offset, begin, end;
};

// The CPU takes the offsets. A GPU takes the tables that cuda/shift/plan.h makes of them.
struct ShiftOffsets {
  const Index* offsets = nullptr;
  const ChannelPlan* plans = nullptr;
  const Reader* readers = nullptr;  // two for each channel
};

// A grouped 1x1 convolution of a shifted map. Its outputs are the last channels of a tensor
// whose first `shortcut` channels belong to someone else: that is shortcut shift.
struct ConvShape {
  Index batch, in, out, groups, shortcut;
  Grid grid;
  ShiftOffsets shift;        // of the `in` channels
  bool tf32 = false;  // whether a GPU may round float32 factors to TF32

  // Where output channel `channel` of sample `n` starts.
  constexpr Index out_at(Index n, Index channel) const {
    return (n * (shortcut + out) + shortcut + channel) * grid.out_pixels();
  }
};

// A block: in -> mid -> branch channels. With shortcut == 0 the input is added to the branch;
// with shortcut == in it is placed, pooled if strided, before the branch.
struct BlockShape {
  Index batch, in, mid, branch, groups, shortcut;
  Grid grid;
  ShiftOffsets shift;  // of the `mid` channels
  bool relu;           // whether one follows the shortcut
  bool tf32 = false;
  bool bfloat16 = false;  // whether the CPU may round factors to that type
  bool padded = false;    // on the CPU: each offset is a move by a pixel, and zeros lie around the plane

  constexpr Index in_at(Index n, Index channel) const { return (n * in + channel) * grid.pixels(); }
  constexpr Index branch_at(Index n, Index channel) const {
    return (n * branch + channel) * grid.out_pixels();
  }
  constexpr Index out_at(Index n, Index channel) const {
    return (n * (shortcut + branch) + channel) * grid.out_pixels();
  }

  // A saved shifted map has a row for each group and output pixel. The row ends with room for a vector.
  constexpr Index saved_mid_pitch() const { return mid / groups + 16; }
  constexpr Index saved_mid_size() const { return groups * batch * grid.out_pixels() * saved_mid_pitch(); }
};

// A 3x3 convolution with padding 1.
struct StemShape {
  Index batch, in, out;
  Grid grid;
  bool tf32 = false;

  constexpr Index taps() const { return in * 9; }
};

}  // namespace lit_shift
