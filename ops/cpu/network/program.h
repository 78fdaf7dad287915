// A network as a list of steps. lit_shift/compiler/cpu_program.py plans them, for any size of
// image. Maps live in a few regions of one workspace, as the rows of words of micro/network.h.
#pragma once

#include "../../network_shapes.h"
#include "../micro/network.h"
#include "../span.h"

namespace lit_shift::cpu {

// A 1x1 convolution from `depth` rows to `channels`. Its weights start at `offset` in the packed ones.
// `row` is its first input row in a run, and its first output row in a group.
struct PackedConv {
  Index row, depth, channels, offset;
};

// Consecutive input channels of a group that have one move. They are the block's first convolution,
// `conv`, of the source's rows from `conv.row` on; or those rows themselves if it has no channels.
// `incoming` gives the first and second channel beyond them, in the direction of the move: a plane
// that runs out goes on in those.
struct ChannelRun {
  PackedConv conv;
  Index dy, dx;
  PackedConv incoming[2];

  Index rows(Index per_word) const { return conv.channels ? conv.channels / per_word : conv.depth; }
};

// One group of a step's last convolution. It reads its runs, and writes from the target's row `conv.row` on.
struct ConvGroup {
  PackedConv conv;
  Index first_run, runs;
};

// `source`, `target` and `shortcut` number regions. Unless `shortcut` is -1, its rows from `shortcut_row`
// on are added to the output; or `pooled_rows` of them are pooled into the target's first rows. Unless `relu`
// is 0, a ReLU ends the convolution.
//
// In int8, `zero_points` is where the packed weights have a byte for each pooled channel, which stands for 0 in
// it. It is -1 where all are 0.
struct Step {
  Index kind, source, target, stride, first_group, groups, shortcut, shortcut_row, pooled_rows, zero_points, relu;
};

// The last word may have idle channels. `zero_points` is as in a step.
struct ChannelRange {
  Index region, row, channels, zero_points;
};

// The packed weights of an int8 program start with these. An image's value x becomes the byte
// x * input_scale + zero_point; and for each channel of the result, the worth of a step follows.
enum Int8Scales : Index { kInputScale, kZeroPoint, kResultScales };

// The map that a step leaves, which is also written out as NCHW, for a backbone. `out` is [batch, channels, pixels].
struct Tap {
  Index step;
  ChannelRange map;
  Index pixels;
  float* out;
};

struct Program {
  Span<const Step> steps;
  Span<const ConvGroup> groups;
  Span<const ChannelRun> runs;
  Span<const float> packed_weights;
  ChannelRange result;
  Index image_channels;
  const NetworkKernels& micro;
  Span<const Tap> taps = {};

  Span<const ConvGroup> groups_of(const Step& s) const { return groups.subspan(s.first_group, s.groups); }
  Span<const ChannelRun> runs_of(const ConvGroup& g) const { return runs.subspan(g.first_run, g.runs); }
};

}  // namespace lit_shift::cpu
