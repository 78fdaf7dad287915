// A block's wide middle map never reaches main memory. Some input rows of the second convolution
// need only a stretch of it, their window, which is computed into a buffer that fits the L2 cache.
//
// At stride 1 a window is laid out as in NCHW: the rows' planes, moved by the channel shift, and the
// few pixels by which address shift spills into their neighbours. Both shifts are then offsets into
// the buffer. At stride 2 only a quarter of those pixels is ever read. So the shifts move to the
// loads of the first convolution, and the window holds just that quarter.
#pragma once

#include <vector>

#include "../../shift_shapes.h"

namespace lit_shift::cpu {

struct Window {
  // Pixels [pixel, pixel + pixels) of consecutive channels in one group of the first convolution.
  // At stride 2 they count on the output grid, and are read `shift` floats further on.
  struct Piece {
    Index channel, channels, pixel, pixels, shift;
    Index at;  // where the first of them sits in the buffer
  };
  struct Range {
    Index begin, end;
  };

  Index first;  // the first of the second convolution's input rows
  Index size;
  std::vector<Index> rows;  // where each of them starts in the buffer
  std::vector<Piece> pieces;

  // For the gradient: rows that overlap another must add, the others may overwrite, and
  // `unwritten` is everything that those others leave out.
  std::vector<unsigned char> overlaps;
  std::vector<Range> unwritten;

  Window(const BlockShape&, Index first_row, Index count);

 private:
  void plan_whole(const BlockShape&, Index count);
  void plan_strided(const BlockShape&, Index count);
};

// Windows that cover the middle map, `parts` to each group of the second convolution.
struct Windows {
  std::vector<Window> all;
  Index size = 0;  // floats in the largest, rounded up to a cache line

  Windows(const BlockShape&, Index parts);
};

}  // namespace lit_shift::cpu
