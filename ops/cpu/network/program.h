// A network as a list of steps. lit_shift/inference/program.py writes these tables, for any size of
// image. Maps live in a few regions of one buffer, as the rows of words of micro/network.h.
#pragma once

#include <span>

#include "../micro/network.h"

namespace lit_shift::cpu {

constexpr Index kRegions = 4;

// A packed 1x1 convolution of `depth` rows.
struct Layer {
  Index row, depth, channels, weights;
};

// Channels that move alike. They are `layer` of the source's rows from `layer.row` on, or those rows
// themselves if it has no channels. `incoming` gives the first and second channel beyond them, in
// the direction of the move: a plane that runs out goes on in those.
struct Run {
  Layer layer;
  Index dy, dx;
  Layer incoming[2];

  Index rows(Index per_word) const { return layer.channels ? layer.channels / per_word : layer.depth; }
};

// One group of a convolution. It reads its runs, and writes from the target's row `layer.row` on.
struct Part {
  Layer layer;
  Index first_run, runs;
};

enum Kind : Index {
  kStem,  // 3x3 taps of the image, in place of runs
  kConv,
  kCopy,  // writes its runs as they are, moved with zero padding
};

// The rows of `shortcut`, unless that is -1, are added to the output; or the first `pooled` of them
// are pooled into the target's first rows.
struct Step {
  Kind kind;
  Index source, target, stride, first_part, parts, shortcut, shortcut_row, pooled;
};

struct Place {
  Index region, row, rows;
};

struct Program {
  std::span<const Step> steps;
  std::span<const Part> parts;
  std::span<const Run> runs;
  std::span<const float> weights;
  Place result;
  Index image_channels;
  const NetworkMicro& micro;

  std::span<const Part> parts_of(const Step& s) const { return parts.subspan(s.first_part, s.parts); }
  std::span<const Run> runs_of(const Part& p) const { return runs.subspan(p.first_run, p.runs); }
};

}  // namespace lit_shift::cpu
