// A folded network as tables, for any size of image. lit_shift/compiler/cuda_program.py plans them.
//
// Maps are channels-last: a row for each pixel and a column for each channel. A shift then moves a
// run of columns by whole rows, so every load is 16 aligned bytes. Address shift spills from a plane
// into the next, so a map that is read with moves has a halo of rows before and after each sample's,
// in which its writer repeats the ends of the neighbouring planes.
#pragma once

#include <span>

#include "../../network_shapes.h"

namespace lit_shift::cuda::network {

constexpr int kPitchStep = 8;     // columns
constexpr int kQuad = 4;          // columns that a thread stores at once
constexpr int kUnit = 16;         // output columns of a tensor-core tile
constexpr int kChunkBytes = 16;   // a thread's load; four chunks are a step along the depth
constexpr int kStemColumns = 32;  // of a thread block

// The channels are the columns [first, first + channels). The others hold finite values.
struct MapSpec {
  Index region, first, channels, pitch;
  Index level;  // how often the image's sides were halved
  Index max_move;  // the longest move with which it is read
};

// `source`, `target` and `shortcut` number maps. `offset` is in words, into the constants:
//   stem  float bias[columns], float weight[in_chans * 9][columns]
//   copy  ShiftedRead[pitch]
//   conv  int bounds[groups + 1], padded to whole chunks; and for each group, which writes the columns
//         [bounds[g], bounds[g + 1]) in units that start at the quad of bounds[g]:
//         ShiftedRead[depth_steps * 4], float bias[units * kUnit], T weight[depth_steps][units][2][lane][chunk]
// The shortcut's columns from `shortcut_column` on are added, or else, if `concat_columns` is not 0, that many
// of them are copied to the target's first columns. Across a stride they are averaged. Unless `relu` is 0, a
// ReLU ends the convolution's own columns.
struct Step {
  Index kind, source, target, offset, groups, depth_steps, units, shortcut, shortcut_column, concat_columns, relu;
};

// Where a chunk of a convolution's input starts, or where a copy finds a column.
struct alignas(8) ShiftedRead {
  int column;
  short dy, dx;
};

struct Program {
  std::span<const MapSpec> maps;
  std::span<const Step> steps;  // the stem is the first, and the last one's target is the result
  std::span<const int> constants;  // on the device
};

struct Images {
  Index batch, channels, height, width;
  bool operator==(const Images&) const = default;
};

constexpr bool adds(const Step& step) { return step.shortcut >= 0 && !step.concat_columns; }

// Of a convolution's constants, in words.
constexpr Index bounds_size(const Step& step) { return round_up(step.groups + 1, kChunkBytes / 4); }
constexpr Index group_size(const Step& step) {
  return step.depth_steps * 8 + step.units * kUnit * (1 + step.depth_steps * kChunkBytes);
}

}  // namespace lit_shift::cuda::network
