#include "middle.h"

namespace lit_shift::cpu {
namespace {

// A strided piece's pixels, as up to three rectangles of the grid: a row's end, whole rows, and a
// row's start. Calls body(offset in the plane, offset in the piece, the rectangle's extent).
template <class Body>
void for_rectangles(const Grid& grid, const Window::Piece& piece, Body body) {
  const Index columns = grid.out_width(), end = piece.pixel + piece.pixels;
  for (Index p = piece.pixel; p < end;) {
    const Index h = p / columns, w = p % columns, width = std::min(columns - w, end - p);
    const Index height = width == columns ? (end - p) / columns : 1;
    body((h * grid.width + w) * grid.stride + piece.shift, p - piece.pixel,
         Grid{(height - 1) * grid.stride + 1, (width - 1) * grid.stride + 1, grid.stride});
    p += height * width;
  }
}

}  // namespace

Middle::Middle(const Block& block, const Folded& folded, const Windows& windows, Index chunk,
               Prefetch& prefetch)
    : shape_(block.shape),
      depth_(shape_.in / shape_.groups),
      pixels_(shape_.grid.out_pixels()),
      size_(windows.size),
      x_(block.x),
      folded_(folded),
      prefetch_(prefetch),
      buffer_(chunk * size_),
      gathered_(shape_.grid.stride == 1 ? 0 : chunk * depth_ * pixels_) {}

void Middle::find_inputs(const Window::Piece& piece, Index first, Index samples) {
  const Grid grid = shape_.grid;
  const float* x = x_ + shape_.in_at(first, first_input(piece));
  if (grid.stride == 1) {
    inputs_.fill(samples, depth_, [&](Index s, Index k) { return x + shape_.in_at(s, k) + piece.pixel; });
    return;
  }
  inputs_.fill(samples, depth_, [&](Index s, Index k) { return gathered(s, k); });
  for_rectangles(grid, piece, [&](Index from, Index to, Grid extent) {
    for (Index s = 0; s < samples; ++s)
      for (Index k = 0; k < depth_; ++k)
        kernels_.subsample(x + shape_.in_at(s, k) + from, extent, grid.width, gathered(s, k) + to,
                           grid.out_width());
  });
}

void Middle::find_outputs(const Window::Piece& piece, Index samples, float* buffer) {
  outputs_.fill(samples, piece.channels,
                [&](Index s, Index r) { return buffer + s * size_ + piece.at + r * pixels_; });
}

const Sources& Middle::compute(const Window& window, Index first, Index samples) {
  for (const auto& piece : window.pieces) {
    find_inputs(piece, first, samples);
    find_outputs(piece, samples, buffer_.at());
    for (Index s = 0; s < samples; ++s) {
      Product job{folded_.weight.at(piece.channel * depth_), depth_, 1, piece.channels, depth_,
                  piece.pixels, inputs_[s], outputs_[s], &prefetch_};
      job.bias = folded_.bias.at(piece.channel);
      job.relu = true;
      kernels_.multiply(job);
    }
  }
  rows_.fill(samples, window.rows.size(),
             [&](Index s, Index k) { return buffer_.at(s * size_ + window.rows[k]); });
  return rows_;
}

void Middle::backward(const Window::Piece& piece, Index first, Index samples, float* grad,
                      float* dx, double* dw, double* db) {
  const Grid grid = shape_.grid;
  const bool strided = grid.stride > 1;
  find_inputs(piece, first, samples);
  find_outputs(piece, samples, grad);
  kernels_.sum_rows(outputs_[0], samples, piece.channels, piece.pixels, db + piece.channel);
  kernels_.correlate({outputs_[0], inputs_[0], piece.channels, depth_, samples, piece.pixels,
                      dw + piece.channel * depth_, &prefetch_});

  dx += shape_.in_at(first, first_input(piece));
  input_grads_.fill(samples, depth_, [&](Index s, Index k) {
    return strided ? gathered(s, k) : dx + shape_.in_at(s, k) + piece.pixel;
  });
  for (Index s = 0; s < samples; ++s) {
    Product job{folded_.weight.at(piece.channel * depth_), 1, depth_, depth_, piece.channels,
                piece.pixels, outputs_[s], input_grads_[s], &prefetch_};
    job.add = !strided;
    kernels_.multiply(job);
  }
  if (!strided) return;
  for_rectangles(grid, piece, [&](Index to, Index from, Grid extent) {
    for (Index s = 0; s < samples; ++s)
      for (Index k = 0; k < depth_; ++k)
        kernels_.subsample_grad(gathered(s, k) + from, grid.out_width(), extent, grid.width,
                                dx + shape_.in_at(s, k) + to);
  });
}

}  // namespace lit_shift::cpu
