// Where everything lies in the workspace, for one size of image.
#pragma once

#include <algorithm>

#include "program.h"

namespace lit_shift::cpu {

constexpr Index kMaxTileLines = 16;  // lines

// The most lines of pixels in a step's tile: what its second convolution reads should fit in L1.
constexpr Index tile_lines(Index depth) { return std::clamp<Index>(96 / depth * 4, 4, kMaxTileLines); }

// The size of the map in each region, as the steps go by.
class Grids {
 public:
  explicit Grids(Grid image) { std::fill_n(grids_, kRegions, image); }

  // Returns the grid that the step reads, and notes the one that it writes.
  Grid advance(const Step& step) {
    const Grid read{grids_[step.source].height, grids_[step.source].width, step.stride};
    grids_[step.target] = {read.out_height(), read.out_width(), 1};
    return read;
  }

 private:
  Grid grids_[kRegions];
};

// In words. A sample has the regions and then its features; a worker has `mid`, `gathered`,
// `incoming` and the int8 GEMM's `widened`. Every size comes from the rows that the steps touch, so none
// can reach outside.
struct Layout {
  // Throws if the program is malformed.
  Layout(const Program&, Index height, Index width);

  Index regions[kRegions], features, sample;
  Index gathered, incoming, widened, worker;
  Grid image, result;
};

}  // namespace lit_shift::cpu
