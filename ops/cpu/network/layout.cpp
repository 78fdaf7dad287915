#include "layout.h"

#include <stdexcept>
#include <string>

namespace lit_shift::cpu {
namespace {

constexpr Index kMostRows = 1 << 20;

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("the network's program has ") + what);
}

bool within(Index first, Index count, Index size) {
  return 0 <= first && 0 <= count && count <= size && first <= size - count;
}

void check_weights(const Program& program, const Layer& layer) {
  require(layer.depth > 0 && layer.depth <= kMostRows && layer.channels > 0 &&
              layer.channels <= kMostRows && layer.channels % program.micro.channels_per_word == 0,
          "a layer of impossible size");
  const Index words = ceil_div(layer.channels, kPackedChannels) * kPackedChannels * (layer.depth + 1);
  require(within(layer.weights, words + kLineWords, program.weights.size()), "too few weights");
}

}  // namespace

Layout::Layout(const Program& program, Index height, Index width) : image{height, width, 1} {
  require(height > 0 && width > 0 && width < (Index{1} << 31) / height,
          "no room for this size of image; the limit is 2^31 pixels");
  require(!program.steps.empty() && program.steps[0].kind == kStem, "no stem");
  const Index per_word = program.micro.channels_per_word;
  Index sizes[kRegions] = {}, mid_words = 0, gathered_words = 0;
  const auto touch = [&](Index region, Index row, Index rows, Index pixels) {
    require(within(region, 1, kRegions) && rows > 0 && within(row, rows, kMostRows),
            "rows out of range");
    // A shifted load ends up to a line further on.
    sizes[region] = std::max(sizes[region], (row + rows) * pitch_of(pixels) + kLineWords);
  };

  Grid grid = image;
  for (const Step& step : program.steps) {
    require(step.stride == 1 || (step.stride == 2 && step.kind != kCopy), "a wrong stride");
    require(step.kind == kConv || step.kind == kCopy || &step == &program.steps[0], "a wrong step");
    require(step.parts > 0 && within(step.first_part, step.parts, program.parts.size()),
            "parts out of range");
    grid.stride = step.stride;
    const Index pixels = grid.pixels(), out_pixels = grid.out_pixels();
    const bool adds = step.shortcut >= 0 && !step.pooled;
    if (step.pooled) {
      require(step.stride == 2, "pooling without a stride");
      touch(step.shortcut, step.shortcut_row, step.pooled, pixels);
      touch(step.target, 0, step.pooled, out_pixels);
    }
    for (const Part& part : program.parts_of(step)) {
      require(within(part.first_run, part.runs, program.runs.size()), "runs out of range");
      Index depth = 0, deepest = 0;
      for (const Run& run : program.runs_of(part)) {
        require(within(run.dy + 1, 1, 3) && within(run.dx + 1, 1, 3), "a move beyond one pixel");
        const auto reads = [&](const Layer& layer, bool multiplies) {
          if (multiplies) check_weights(program, layer);
          touch(step.source, layer.row, layer.depth, pixels);
          deepest = std::max(deepest, layer.depth);
        };
        reads(run.layer, run.layer.channels);
        require(step.kind == kConv || !run.layer.channels, "a convolution in a copy");
        for (const Layer& layer : run.incoming) {
          if (step.kind != kConv || !(run.dy || run.dx)) break;
          require(layer.channels == per_word, "more than a word coming in");
          reads(layer, true);
        }
        depth += run.rows(per_word);
      }
      require(part.layer.depth == (step.kind == kStem ? 9 * program.image_channels : depth),
              "a layer that does not fit its input");
      if (step.kind != kCopy) check_weights(program, part.layer);
      const Index rows = step.kind == kCopy ? depth : part.layer.channels / per_word;
      touch(step.target, part.layer.row, rows, out_pixels);
      if (adds) touch(step.shortcut, step.shortcut_row, part.layer.row + rows, out_pixels);
      const Index pitch = (tile_lines(program.parts[step.first_part].layer.depth) + 1) * kLineWords;
      mid_words = std::max(mid_words, part.layer.depth * pitch);
      gathered_words = std::max(gathered_words, deepest * pitch);
    }
    grid = {grid.out_height(), grid.out_width(), 1};
  }
  result = grid;
  touch(program.result.region, program.result.row, program.result.rows, grid.pixels());

  features = 0;
  for (Index r = 0; r < kRegions; ++r) regions[r] = features, features += sizes[r];
  sample = features + lines_of(program.result.rows * per_word) * kLineWords;
  gathered = mid_words;
  incoming = gathered + gathered_words + kLineWords;
  worker = incoming + (kWidestTile + 1) * kLineWords;
}

}  // namespace lit_shift::cpu
