// The sizes of the shift ops, free of torch types and of any one device.
//
// Activations are dense NCHW. A shift is one offset per channel: channel c of the shifted
// map is the P = H*W values that start at c*P + offsets[c], modulo the sample's length C*P.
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

// A shifted channel starts at this pixel of this channel. Its pixels [begin, end) read elements
// that nothing else reads.
struct alignas(16) Reach {
  std::int32_t channel, pixel, begin, end;
};

// Every other element of a sample is listed, in order, once for each shifted pixel that reads it;
// or once with channel -1 if none does. So the transposed shift needs no atomics.
struct alignas(16) Stray {
  std::int32_t element, channel, pixel;
};

// The CPU takes the offsets. A GPU takes what lit_shift/functional/shift_plan.py makes of them.
struct Shift {
  const Index* offsets;
  const Reach* reaches = nullptr;
  const Stray* strays = nullptr;
  Index stray_count = 0;
};

// A grouped 1x1 convolution of a shifted map. Its outputs are the last channels of a tensor
// whose first `shortcut` channels belong to someone else: that is shortcut shift.
struct ConvShape {
  Index batch, in, out, groups, shortcut;
  Grid grid;
  Shift shift;  // of the `in` channels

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
  Shift shift;  // of the `mid` channels

  constexpr Index in_at(Index n, Index channel) const { return (n * in + channel) * grid.pixels(); }
  constexpr Index branch_at(Index n, Index channel) const {
    return (n * branch + channel) * grid.out_pixels();
  }
  constexpr Index out_at(Index n, Index channel) const {
    return (n * (shortcut + branch) + channel) * grid.out_pixels();
  }
};

// A 3x3 convolution with padding 1.
struct StemShape {
  Index batch, in, out;
  Grid grid;

  constexpr Index taps() const { return in * 9; }
};

}  // namespace lit_shift
