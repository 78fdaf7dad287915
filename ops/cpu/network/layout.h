// Where everything lies in the workspace, for one size of image.
#pragma once

#include <algorithm>

#include "program.h"

namespace lit_shift::cpu {

constexpr Index kMaxTileLines = 16;  // lines

// The most lines of pixels in a step's tile: what its second convolution reads should fit in L1.
constexpr Index tile_lines(Index depth) { return std::clamp<Index>(96 / depth * 4, 4, kMaxTileLines); }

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
