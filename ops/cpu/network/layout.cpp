// Checks a program, and sizes each region by the rows that its steps touch.
#include "layout.h"

#include <stdexcept>
#include <string>

namespace lit_shift::cpu {
namespace {

constexpr Index kMaxRows = 1 << 20;

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("the network's program has ") + what);
}

bool within(Index first, Index count, Index size) {
  return 0 <= first && 0 <= count && count <= size && first <= size - count;
}

void check_weights(const Program& program, const PackedConv& conv) {
  require(conv.depth > 0 && conv.depth <= kMaxRows && conv.channels > 0 &&
          conv.channels <= kMaxRows && conv.channels % program.micro.channels_per_word == 0,
          "a layer of impossible size");
  const Index words = program.micro.is_int8() ? conv.channels * (conv.depth + kInt8HeaderWords)
                                              : round_up(conv.channels, kPackedChannels) * (conv.depth + 1);
  require(within(conv.offset, words + kLineWords, program.packed_weights.size()), "too few weights");
}

void check_zero_points(const Program& program, Index offset, Index words) {
  require(offset == -1 || (program.micro.is_int8() && within(offset, words, program.packed_weights.size())),
          "zero points out of range");
}

}  // namespace

Layout::Layout(const Program& program, Index height, Index width) : image{height, width, 1} {
  require(height > 0 && width > 0 && width < (Index{1} << 31) / height,
          "no room for this size of image; the limit is 2^31 pixels");
  require(!program.steps.empty() && program.steps[0].kind == kStem, "no stem");
  const Index per_word = program.micro.channels_per_word;
  const bool int8 = program.micro.is_int8();
  Index sizes[kRegions] = {}, mid_words = 0, gathered_words = 0;
  const auto touch = [&](Index region, Index row, Index rows, Index pixels) {
    require(within(region, 1, kRegions) && rows > 0 && within(row, rows, kMaxRows),
            "rows out of range");
    // A shifted load ends up to a line further on.
    sizes[region] = std::max(sizes[region], (row + rows) * pitch_of(pixels) + kLineWords);
  };

  Grids grids(image);
  for (const Step& step : program.steps) {
    require(step.stride == 1 || (step.stride == 2 && step.kind != kCopy), "a wrong stride");
    require(step.kind == kConv || step.kind == kCopy || &step == &program.steps[0], "a wrong step");
    require(step.groups > 0 && within(step.first_group, step.groups, program.groups.size()),
            "groups out of range");
    require(within(step.source, 1, kRegions) && within(step.target, 1, kRegions), "regions out of range");
    const Grid grid = grids.advance(step);
    const Index pixels = grid.pixels(), out_pixels = grid.out_pixels();
    const bool adds = step.shortcut >= 0 && !step.pooled_rows;
    if (step.pooled_rows) {
      require(step.stride == 2, "pooling without a stride");
      touch(step.shortcut, step.shortcut_row, step.pooled_rows, pixels);
      touch(step.target, 0, step.pooled_rows, out_pixels);
      check_zero_points(program, step.zero_points, step.pooled_rows);
    }
    for (const ConvGroup& group : program.groups_of(step)) {
      require(within(group.first_run, group.runs, program.runs.size()), "runs out of range");
      Index depth = 0, deepest = 0;
      for (const ChannelRun& run : program.runs_of(group)) {
        require(within(run.dy + 1, 1, 3) && within(run.dx + 1, 1, 3), "a move beyond one pixel");
        const auto reads = [&](const PackedConv& conv, bool multiplies) {
          if (multiplies) check_weights(program, conv);
          touch(step.source, conv.row, conv.depth, pixels);
          deepest = std::max(deepest, conv.depth);
        };
        reads(run.conv, run.conv.channels);
        require(step.kind == kConv || !run.conv.channels, "a convolution in a copy");
        for (const PackedConv& conv : run.incoming) {
          if (step.kind != kConv || !(run.dy || run.dx)) break;
          require(conv.channels == per_word, "more than a word coming in");
          reads(conv, true);
        }
        depth += run.rows(per_word);
      }
      Index mid_rows = depth;
      if (step.kind == kStem) {  // int8 turns the taps in `mid` into words in `gathered`
        depth = mid_rows = 9 * program.image_channels;
        if (int8) deepest = depth = ceil_div(mid_rows, per_word);
      }
      require(group.conv.depth == depth, "a layer that does not fit its input");
      if (step.kind != kCopy) check_weights(program, group.conv);
      const Index rows = step.kind == kCopy ? depth : group.conv.channels / per_word;
      touch(step.target, group.conv.row, rows, out_pixels);
      if (adds) touch(step.shortcut, step.shortcut_row, group.conv.row + rows, out_pixels);
      const Index pitch = (tile_lines(program.groups[step.first_group].conv.depth) + 1) * kLineWords;
      mid_words = std::max(mid_words, mid_rows * pitch);
      gathered_words = std::max(gathered_words, deepest * pitch);
    }
    for (const Tap& tap : program.taps) {
      if (tap.step != &step - program.steps.data()) continue;
      require(!int8 && tap.pixels == out_pixels && within(0, tap.map.channels, kMaxRows), "a tap that does not fit");
      touch(tap.map.region, tap.map.row, ceil_div(tap.map.channels, per_word), out_pixels);
    }
    result = {grid.out_height(), grid.out_width(), 1};
  }
  const Index channels = program.result.channels;
  require(within(0, channels, kMaxRows), "rows out of range");
  touch(program.result.region, program.result.row, ceil_div(channels, per_word), result.pixels());
  require(!int8 || within(kResultScales, channels, program.packed_weights.size()), "too few scales");
  check_zero_points(program, program.result.zero_points, ceil_div(channels, per_word));

  features = 0;
  for (Index r = 0; r < kRegions; ++r) regions[r] = features, features += sizes[r];
  sample = features + lines_of(channels) * kLineWords;
  gathered = mid_words;
  incoming = gathered + gathered_words + kLineWords;
  widened = incoming + (kMaxTileLines + 1) * kLineWords;
  worker = widened + (int8 ? 2 * std::max(mid_words, gathered_words) : 0);
}

}  // namespace lit_shift::cpu
