// A block is y = relu(W2 * shift(relu(W1 * x)) + shortcut), with both batch-norms folded in.
//
// A task makes only the middle channels and pixels that its tile of y reads, so they stay in L1 and
// no task waits for another. A 1x1 convolution commutes with a move inside a plane, so the address
// shift becomes an offset on the loads of x, and the channel shift a choice of W1's rows. Under a
// stride, only the quarter of the middle that is read gets computed. Pixels that leave the plane are
// read from its other end, which is right except that they belong to the neighbouring channel;
// `carry` then moves them there.
#include "tiles.h"

#include <cstring>

#include "pieces.h"

namespace lit_shift::cpu {

Tiles::Tiles(const Program& program, const Layout& layout, const Step& step, Grid grid,
             Memory memory, Index workers)
    : program_(program), step_(step), grid_(grid) {
  const auto region = [&](Index r) { return memory.sample + layout.regions[r]; };
  pitch_ = pitch_of(grid.pixels());
  out_pixels_ = grid.out_pixels(), out_pitch_ = pitch_of(out_pixels_);
  source_ = step.kind == kStem ? memory.image : region(step.source);
  target_ = region(step.target);
  shortcut_ = nullptr;
  if (step.shortcut >= 0)
    shortcut_ = region(step.shortcut) + step.shortcut_row * (step.pooled ? pitch_ : out_pitch_);
  mid_ = memory.scratch;
  gathered_ = memory.scratch + layout.gathered, incoming_ = memory.scratch + layout.incoming;

  const Layer& layer = program.parts[step.first_part].layer;
  const Index widest = tile_lines(layer.depth);
  mid_pitch_ = (widest + 1) * kLineWords;
  lines_ = lines_of(out_pixels_);
  tiles_ = step.kind == kCopy ? 1 : ceil_div(lines_, widest);
  while (tiles_ < lines_ && tasks() < 4 * workers && tasks() % workers) ++tiles_;
  // A worker's share is some groups where the weights outweigh the maps, and else some pixels, which
  // then stay in its cache from block to block.
  by_groups_ = 2 * layer.depth > out_pixels_;
}

void Tiles::run(Index task) const {
  const Index part = by_groups_ ? task / tiles_ : task % step_.parts;
  const Index at = by_groups_ ? task % tiles_ : task / step_.parts;
  const Tile tile{lines_ * at / tiles_ * kLineWords,
                  std::min(lines_ * (at + 1) / tiles_ * kLineWords, out_pixels_)};
  const Part& own = program_.parts[step_.first_part + part];
  if (step_.kind == kStem) stem(own, tile);
  else if (step_.kind == kCopy) copy(own, tile);
  else conv(own, tile);
  if (step_.pooled) pool(part, tile);
}

void Tiles::multiply(const Layer& layer, Rows rows, Index pixels, float* dst) const {
  const float* weights = &program_.weights[layer.weights];
  program_.micro.multiply({weights, &rows, 1, layer.channels, pixels, dst, mid_pitch_});
}

// The first output pixel that, unshifted, reads this input pixel or a later one.
Index Tiles::first_reader(Index pixel) const {
  pixel = std::clamp<Index>(pixel, 0, grid_.pixels());
  if (grid_.stride == 1) return pixel;
  const Index row = pixel / grid_.width, column = row % 2 ? 0 : pixel % grid_.width;
  return (row + 1) / 2 * ((grid_.width + 1) / 2) + (column + 1) / 2;
}

void Tiles::make_rows(const Run& run, Tile tile, bool adjacent, float* mid) const {
  const NetworkMicro& micro = program_.micro;
  const Index offset = run.dy * grid_.width + run.dx, pixels = grid_.pixels();
  if (adjacent) return multiply(run.layer, source(run.layer, tile.begin + offset), tile.pixels(), mid);

  Pieces pieces;
  const auto make = [&](const Layer& layer, Tile own, float* dst) {
    Pieces::circular(pieces, grid_, offset, own.begin, own.end);
    pieces.gather(micro, source(layer), layer.channels ? gathered_ : dst, mid_pitch_);
    if (layer.channels) multiply(layer, {gathered_, mid_pitch_, layer.depth}, own.pixels(), dst);
  };
  make(run.layer, tile, mid);
  // Only in a plane of one row can a pixel go two planes on.
  for (Index planes = 0; planes < 2 && offset; ++planes) {
    Tile spilled = tile;
    if (offset > 0) spilled.begin = std::max(tile.begin, first_reader((planes + 1) * pixels - offset));
    else spilled.end = std::min(tile.end, first_reader(-planes * pixels - offset));
    if (spilled.begin >= spilled.end) break;
    make(run.incoming[planes], spilled, incoming_);
    micro.carry({mid, mid_pitch_, run.rows(micro.channels_per_word), spilled.begin - tile.begin,
                 spilled.end - tile.begin, incoming_, offset > 0});
  }
}

void Tiles::conv(const Part& part, Tile tile) const {
  constexpr Index kMostSources = 16;
  Rows sources[kMostSources];
  Index count = 0;
  bool in_mid = false;
  float* mid = mid_;
  for (const Run& run : program_.runs_of(part)) {
    const Index offset = run.dy * grid_.width + run.dx;
    const bool adjacent =
        grid_.stride == 1 && tile.begin + offset >= 0 && tile.end + offset <= grid_.pixels();
    if (adjacent && !run.layer.channels && count < kMostSources - 1) {
      sources[count++] = source(run.layer, tile.begin + offset), in_mid = false;
      continue;
    }
    make_rows(run, tile, adjacent && run.layer.channels, mid);
    if (!in_mid) sources[count++] = {mid, mid_pitch_, 0}, in_mid = true;
    const Index rows = run.rows(program_.micro.channels_per_word);
    sources[count - 1].count += rows, mid += rows * mid_pitch_;
  }
  const Layer& layer = part.layer;
  const Index at = layer.row * out_pitch_ + tile.begin;
  program_.micro.multiply({&program_.weights[layer.weights], sources, count, layer.channels,
                           tile.pixels(), target_ + at, out_pitch_,
                           shortcut_ && !step_.pooled ? shortcut_ + at : nullptr});
}

void Tiles::stem(const Part& part, Tile tile) const {
  const Rows image{source_, grid_.pixels(), program_.image_channels};
  Pieces pieces;
  for (Index tap = 0; tap < 9; ++tap) {
    Pieces::padded(pieces, grid_, tap / 3 - 1, tap % 3 - 1, tile.begin, tile.end);
    pieces.gather(program_.micro, image, mid_ + tap * image.count * mid_pitch_, mid_pitch_);
  }
  const Layer& layer = part.layer;
  const Rows taps{mid_, mid_pitch_, layer.depth};
  program_.micro.multiply_floats({&program_.weights[layer.weights], &taps, 1, layer.channels,
                                  tile.pixels(), target_ + layer.row * out_pitch_ + tile.begin,
                                  out_pitch_});
}

// The part's share of the channels, in the rows that start in the tile.
void Tiles::pool(Index part, Tile tile) const {
  const Index first = step_.pooled * part / step_.parts, width = grid_.out_width();
  const Rows rows{shortcut_ + first * pitch_, pitch_, step_.pooled * (part + 1) / step_.parts - first};
  program_.micro.pool(rows, grid_, ceil_div(tile.begin, width), ceil_div(tile.end, width),
                      target_ + first * out_pitch_, out_pitch_);
}

// Channel shuffle and feature-map shift: one flat copy for each channel, and then its border.
void Tiles::copy(const Part& part, Tile tile) const {
  const Index width = grid_.width;
  float* to = target_ + part.layer.row * pitch_;
  for (const Run& run : program_.runs_of(part)) {
    const Index offset = run.dy * width + run.dx;
    const Index begin = std::clamp(-offset, tile.begin, tile.end);
    const Index end = std::clamp(grid_.pixels() - offset, begin, tile.end);
    const Index border = run.dx ? tile.begin / width * width + (run.dx > 0) * (width - 1) : tile.end;
    const float* from = source(run.layer, offset).first;
    for (Index r = 0; r < run.layer.depth; ++r, from += pitch_, to += pitch_) {
      std::fill(to + tile.begin, to + begin, 0.0f);
      std::memcpy(to + begin, from + begin, (end - begin) * sizeof(float));
      std::fill(to + end, to + tile.end, 0.0f);
      for (Index p = border < tile.begin ? border + width : border; p < tile.end; p += width) to[p] = 0;
    }
  }
}

}  // namespace lit_shift::cpu
