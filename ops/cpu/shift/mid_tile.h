// The wide map between a block's convolutions, `mid`, never reaches main memory. Some input rows of the
// second convolution need only a part of it, their tile, which is computed into a buffer that fits L2.
//
// At stride 1 a tile is laid out as in NCHW: the rows' planes, moved by the channel shift, and the few
// pixels by which address shift spills into their neighbours. Both shifts are then offsets into the
// buffer. At stride 2 only a quarter of those pixels is ever read. So the shifts move to the loads of the
// first convolution, and the tile holds just that quarter.
//
// A padded shift keeps the planes apart, so that nothing spills, and zeroes what a row reads beyond its plane.
#pragma once

#include <vector>

#include "../../shift_shapes.h"

namespace lit_shift::cpu {

struct MidTile {
  // Pixels [pixel, pixel + pixels) of consecutive channels in one group of the first convolution.
  // At stride 2 they count on the output grid, and are read `shift` floats further on.
  struct Segment {
    Index channel, channels, pixel, pixels, shift;
    Index at, pitch;  // where the first of them sits in the buffer, and how far on the next
  };
  struct Range {
    Index begin, end;
  };
  struct Line {
    Index at, count, step;
  };

  Index first;  // the first of the second convolution's input rows
  Index size;
  std::vector<Index> rows;  // where each of them starts in the buffer
  std::vector<Segment> segments;
  std::vector<Line> padding;

  // For the gradient: rows that overlap another must add, the others may overwrite, and
  // `unwritten` is everything that those others leave out.
  std::vector<unsigned char> overlaps;
  std::vector<Range> unwritten;

  MidTile(const BlockShape&, Index first_row, Index count);

 private:
  void plan_whole(const BlockShape&, Index count);
  void plan_strided(const BlockShape&, Index count);
  void plan_apart(const BlockShape&, Index count);
  void plan_padding(const BlockShape&);
};

// Tiles that cover `mid`, `parts` to each group of the second convolution.
struct MidTiles {
  std::vector<MidTile> all;
  Index size = 0;  // floats in the largest, rounded up to a cache line

  MidTiles(const BlockShape&, Index parts);
};

}  // namespace lit_shift::cpu
