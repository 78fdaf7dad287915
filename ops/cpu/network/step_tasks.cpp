// A block of inference is  y = W2 * shift(relu(W1 * x)) + shortcut  and any ReLU, with both batch-norms folded in.
//
// Layout. Maps are the rows of words of micro/network.h, in the regions of layout.h.
//
// Tiling. A task is one group of y on one tile of pixels. It computes only the middle channels and pixels
// that it reads, so they stay in L1 and no task waits for another. A 1x1 convolution commutes with a move
// inside a plane, so the address shift becomes an offset on the loads of x, and the channel shift a choice
// of W1's rows. Under a stride, only the quarter of the middle that is read gets computed. Pixels that
// leave the plane are read from its other end, which is right except that they belong to the neighbouring
// channel; `move_spill` then moves them there.
#include "step_tasks.h"

#include <cstring>

#include "gather_plan.h"

namespace lit_shift::cpu {

StepTasks::StepTasks(const Program& program, const Layout& layout, const Step& step, Grid grid,
                     WorkerMemory memory, Index workers)
    : program_(program), step_(step), grid_(grid) {
  const auto region = [&](Index r) { return memory.sample + layout.regions[r]; };
  pitch_ = pitch_of(grid.pixels());
  out_pixels_ = grid.out_pixels(), out_pitch_ = pitch_of(out_pixels_);
  source_ = step.kind == kStem ? memory.image : region(step.source);
  target_ = region(step.target);
  shortcut_ = nullptr;
  if (step.shortcut >= 0)
    shortcut_ = region(step.shortcut) + step.shortcut_row * (step.pooled_rows ? pitch_ : out_pitch_);
  mid_ = memory.scratch;
  gathered_ = memory.scratch + layout.gathered, incoming_ = memory.scratch + layout.incoming;
  widened_ = memory.scratch + layout.widened;

  const PackedConv& conv = program.groups[step.first_group].conv;
  const Index widest = tile_lines(conv.depth);
  mid_pitch_ = (widest + 1) * kLineWords;
  lines_ = lines_of(out_pixels_);
  tiles_ = step.kind == kCopy ? 1 : ceil_div(lines_, widest);
  while (tiles_ < lines_ && tasks() < 4 * workers && tasks() % workers) ++tiles_;
  // A worker's share is some groups where the weights outweigh the maps, and else some pixels, which
  // then stay in its cache from block to block.
  by_groups_ = 2 * conv.depth > out_pixels_;
}

void StepTasks::run(Index task) const {
  const Index group = by_groups_ ? task / tiles_ : task % step_.groups;
  const Index at = by_groups_ ? task % tiles_ : task / step_.groups;
  const Tile tile{lines_ * at / tiles_ * kLineWords,
                  std::min(lines_ * (at + 1) / tiles_ * kLineWords, out_pixels_)};
  const ConvGroup& own = program_.groups[step_.first_group + group];
  if (step_.kind == kStem) stem(own, tile);
  else if (step_.kind == kCopy) copy(own, tile);
  else block(own, tile);
  if (step_.pooled_rows) pool(group, tile);
}

void StepTasks::gemm(const PackedConv& conv, Rows rows, Index pixels, bool relu, float* dst) const {
  const float* weights = &program_.packed_weights[conv.offset];
  program_.micro.gemm({.weights = weights, .sources = &rows, .source_count = 1, .channels = conv.channels,
                       .pixels = pixels, .dst = dst, .dst_pitch = mid_pitch_, .relu = relu, .scratch = widened_});
}

// The first output pixel that, unshifted, reads this input pixel or a later one.
Index StepTasks::first_reader(Index pixel) const {
  pixel = std::clamp<Index>(pixel, 0, grid_.pixels());
  if (grid_.stride == 1) return pixel;
  const Index row = pixel / grid_.width, column = row % 2 ? 0 : pixel % grid_.width;
  return (row + 1) / 2 * ((grid_.width + 1) / 2) + (column + 1) / 2;
}

void StepTasks::make_rows(const ChannelRun& run, Tile tile, bool adjacent, float* mid) const {
  const NetworkKernels& micro = program_.micro;
  const Index offset = run.dy * grid_.width + run.dx, pixels = grid_.pixels();
  if (adjacent) return gemm(run.conv, source(run.conv, tile.begin + offset), tile.pixels(), true, mid);

  GatherPlan plan;
  const auto make = [&](const PackedConv& conv, Tile own, float* dst) {
    GatherPlan::circular(plan, grid_, offset, own.begin, own.end);
    plan.gather(micro, source(conv), conv.channels ? gathered_ : dst, mid_pitch_);
    if (conv.channels) gemm(conv, {gathered_, mid_pitch_, conv.depth}, own.pixels(), run.conv.channels > 0, dst);
  };
  make(run.conv, tile, mid);
  // Only in a plane of one row can a pixel go two planes on.
  for (Index planes = 0; planes < 2 && offset; ++planes) {
    Tile spilled = tile;
    if (offset > 0) spilled.begin = std::max(tile.begin, first_reader((planes + 1) * pixels - offset));
    else spilled.end = std::min(tile.end, first_reader(-planes * pixels - offset));
    if (spilled.begin >= spilled.end) break;
    make(run.incoming[planes], spilled, incoming_);
    micro.move_spill({mid, mid_pitch_, run.rows(micro.channels_per_word), spilled.begin - tile.begin,
                      spilled.end - tile.begin, incoming_, offset > 0});
  }
}

void StepTasks::block(const ConvGroup& group, Tile tile) const {
  constexpr Index kMaxSources = 16;
  Rows sources[kMaxSources];
  Index count = 0;
  bool in_mid = false;
  float* mid = mid_;
  for (const ChannelRun& run : program_.runs_of(group)) {
    const Index offset = run.dy * grid_.width + run.dx;
    const bool adjacent =
        grid_.stride == 1 && tile.begin + offset >= 0 && tile.end + offset <= grid_.pixels();
    if (adjacent && !run.conv.channels && count < kMaxSources - 1) {
      sources[count++] = source(run.conv, tile.begin + offset), in_mid = false;
      continue;
    }
    make_rows(run, tile, adjacent && run.conv.channels, mid);
    if (!in_mid) sources[count++] = {mid, mid_pitch_, 0}, in_mid = true;
    const Index rows = run.rows(program_.micro.channels_per_word);
    sources[count - 1].count += rows, mid += rows * mid_pitch_;
  }
  const PackedConv& conv = group.conv;
  const Index at = conv.row * out_pitch_ + tile.begin;
  program_.micro.gemm({.weights = &program_.packed_weights[conv.offset], .sources = sources,
                       .source_count = count, .channels = conv.channels, .pixels = tile.pixels(),
                       .dst = target_ + at, .dst_pitch = out_pitch_, .relu = step_.relu != 0,
                       .residual = shortcut_ && !step_.pooled_rows ? shortcut_ + at : nullptr,
                       .scratch = widened_});
}

void StepTasks::stem(const ConvGroup& group, Tile tile) const {
  const Rows image{source_, grid_.pixels(), program_.image_channels};
  GatherPlan plan;
  for (Index tap = 0; tap < 9; ++tap) {
    GatherPlan::padded(plan, grid_, tap / 3 - 1, tap % 3 - 1, tile.begin, tile.end);
    plan.gather(program_.micro, image, mid_ + tap * image.count * mid_pitch_, mid_pitch_);
  }
  const PackedConv& conv = group.conv;
  const NetworkKernels& micro = program_.micro;
  const float* packed = program_.packed_weights.data();
  Rows taps{mid_, mid_pitch_, 9 * image.count};
  if (micro.is_int8()) {
    micro.quantize(taps, tile.pixels(), packed[kInputScale], packed[kZeroPoint], gathered_);
    taps = {gathered_, mid_pitch_, conv.depth};
  }
  const auto stem_gemm = micro.is_int8() ? micro.gemm : micro.float32_gemm;
  stem_gemm({.weights = packed + conv.offset, .sources = &taps, .source_count = 1, .channels = conv.channels,
             .pixels = tile.pixels(), .dst = target_ + conv.row * out_pitch_ + tile.begin,
             .dst_pitch = out_pitch_, .scratch = widened_});
}

// The group's share of the channels, in the rows that start in the tile.
void StepTasks::pool(Index group, Tile tile) const {
  const Index first = step_.pooled_rows * group / step_.groups, width = grid_.out_width();
  const Rows rows{shortcut_ + first * pitch_, pitch_, step_.pooled_rows * (group + 1) / step_.groups - first};
  const float* padding = step_.zero_points < 0 ? nullptr : program_.packed_weights.data() + step_.zero_points + first;
  program_.micro.pool(rows, padding, grid_, ceil_div(tile.begin, width), ceil_div(tile.end, width),
                      target_ + first * out_pitch_, out_pitch_);
}

// Channel shuffle and feature-map shift: one flat copy for each channel, and then its border.
void StepTasks::copy(const ConvGroup& group, Tile tile) const {
  const Index width = grid_.width;
  float* to = target_ + group.conv.row * pitch_;
  for (const ChannelRun& run : program_.runs_of(group)) {
    const Index offset = run.dy * width + run.dx;
    const Index begin = std::clamp(-offset, tile.begin, tile.end);
    const Index end = std::clamp(grid_.pixels() - offset, begin, tile.end);
    const Index border = run.dx ? tile.begin / width * width + (run.dx > 0) * (width - 1) : tile.end;
    const float* from = source(run.conv, offset).first;
    for (Index r = 0; r < run.conv.depth; ++r, from += pitch_, to += pitch_) {
      std::fill(to + tile.begin, to + begin, 0.0f);
      std::memcpy(to + begin, from + begin, (end - begin) * sizeof(float));
      std::fill(to + end, to + tile.end, 0.0f);
      for (Index p = border < tile.begin ? border + width : border; p < tile.end; p += width) to[p] = 0;
    }
  }
}

}  // namespace lit_shift::cpu
