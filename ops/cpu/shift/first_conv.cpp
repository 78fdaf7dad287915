// first_conv.h has the formulas.
#include "first_conv.h"

namespace lit_shift::cpu {
namespace {

// A strided segment's pixels, as up to three rectangles of the grid: a row's end, whole rows, and a
// row's start. Calls body(offset in the plane, offset in the segment, the rectangle's extent).
template <class Body>
void for_rectangles(const Grid& grid, const MidTile::Segment& segment, Body body) {
  const Index columns = grid.out_width(), end = segment.pixel + segment.pixels;
  for (Index p = segment.pixel; p < end;) {
    const Index h = p / columns, w = p % columns, width = std::min(columns - w, end - p);
    const Index height = width == columns ? (end - p) / columns : 1;
    body((h * grid.width + w) * grid.stride + segment.shift, p - segment.pixel,
         Grid{(height - 1) * grid.stride + 1, (width - 1) * grid.stride + 1, grid.stride});
    p += height * width;
  }
}

}  // namespace

FirstConv::FirstConv(const Block& block, const FoldedConvBn& folded, const MidTiles& tiles, Index chunk,
                     Prefetch& prefetch)
    : shape_(block.shape),
      depth_(shape_.in / shape_.groups),
      pixels_(shape_.grid.out_pixels()),
      size_(tiles.size),
      x_(block.x),
      folded_(folded),
      prefetch_(prefetch),
      buffer_(chunk * size_),
      gathered_(shape_.grid.stride == 1 ? 0 : chunk * depth_ * pixels_) {}

void FirstConv::find_inputs(const MidTile::Segment& segment, Index first, Index samples) {
  const Grid grid = shape_.grid;
  const float* x = x_ + shape_.in_at(first, first_input(segment));
  if (grid.stride == 1) {
    inputs_.fill(samples, depth_, [&](Index s, Index k) { return x + shape_.in_at(s, k) + segment.pixel; });
    return;
  }
  inputs_.fill(samples, depth_, [&](Index s, Index k) { return gathered(s, k); });
  for_rectangles(grid, segment, [&](Index from, Index to, Grid extent) {
    for (Index s = 0; s < samples; ++s)
      for (Index k = 0; k < depth_; ++k)
        kernels_.subsample(x + shape_.in_at(s, k) + from, extent, grid.width, gathered(s, k) + to,
                           grid.out_width());
  });
}

void FirstConv::find_outputs(const MidTile::Segment& segment, Index samples, float* buffer) {
  outputs_.fill(samples, segment.channels,
                [&](Index s, Index r) { return buffer + s * size_ + segment.at + r * segment.pitch; });
}

const InputRows& FirstConv::compute(const MidTile& tile, Index first, Index samples) {
  for (const auto& segment : tile.segments) {
    find_inputs(segment, first, samples);
    find_outputs(segment, samples, buffer_.at());
    for (Index s = 0; s < samples; ++s) {
      kernels_.gemm({.weight = folded_.weight.at(segment.channel * depth_), .row_stride = depth_,
                     .depth_stride = 1, .rows = segment.channels, .depth = depth_, .pixels = segment.pixels,
                     .src = inputs_[s], .dst = outputs_[s], .prefetch = &prefetch_,
                     .bias = folded_.bias.at(segment.channel), .relu = true});
    }
  }
  for (Index s = 0; s < samples; ++s)
    for (const auto& line : tile.padding)
      for (Index i = 0; i < line.count; ++i) *buffer_.at(s * size_ + line.at + i * line.step) = 0;
  rows_.fill(samples, tile.rows.size(),
             [&](Index s, Index k) { return buffer_.at(s * size_ + tile.rows[k]); });
  return rows_;
}

void FirstConv::backward(const MidTile::Segment& segment, Index first, Index samples, float* grad,
                         float* dx, double* dw, double* db) {
  const Grid grid = shape_.grid;
  const bool strided = grid.stride > 1;
  find_inputs(segment, first, samples);
  find_outputs(segment, samples, grad);
  kernels_.sum_rows(outputs_[0], samples, segment.channels, segment.pixels, db + segment.channel);
  kernels_.weight_grad({.a = outputs_[0], .b = inputs_[0], .a_rows = segment.channels, .b_rows = depth_,
                        .samples = samples, .pixels = segment.pixels, .out = dw + segment.channel * depth_,
                        .prefetch = &prefetch_});

  dx += shape_.in_at(first, first_input(segment));
  input_grads_.fill(samples, depth_, [&](Index s, Index k) {
    return strided ? gathered(s, k) : dx + shape_.in_at(s, k) + segment.pixel;
  });
  for (Index s = 0; s < samples; ++s) {
    kernels_.gemm({.weight = folded_.weight.at(segment.channel * depth_), .row_stride = 1,
                   .depth_stride = depth_, .rows = depth_, .depth = segment.channels,
                   .pixels = segment.pixels, .src = outputs_[s], .dst = input_grads_[s],
                   .prefetch = &prefetch_, .accumulate = !strided});
  }
  if (!strided) return;
  for_rectangles(grid, segment, [&](Index to, Index from, Grid extent) {
    for (Index s = 0; s < samples; ++s)
      for (Index k = 0; k < depth_; ++k)
        kernels_.subsample_grad(gathered(s, k) + from, grid.out_width(), extent, grid.width,
                                dx + shape_.in_at(s, k) + to);
  });
}

}  // namespace lit_shift::cpu
