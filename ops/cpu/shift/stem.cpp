// The stem, on NCHW maps:  out = relu(conv3x3(x) + bias), with batch-norm folded into weight and bias.
//
// A band of output rows is unfolded (im2col) into [9 * in, pixels], which makes it one GEMM; a band has
// about a thousand pixels, so that it stays in cache. As in a block, batch-norm's statistics come from the
// moments of those rows. So the output is written once, and the backward pass unfolds the image again.
#include "batch_norm.h"

namespace lit_shift::cpu {
namespace {

// Cuts the batch into bands of about a thousand output pixels, and unfolds one at a time.
class Im2col {
 public:
  static Index band_rows(const StemShape& shape) {
    return std::clamp<Index>(1024 / shape.grid.out_width(), 1, shape.grid.out_height());
  }
  static Index per_sample(const StemShape& shape) {
    return ceil_div(shape.grid.out_height(), band_rows(shape));
  }
  static Index count(const StemShape& shape) { return shape.batch * per_sample(shape); }

  Im2col(const StemShape& shape, const float* x)
      : most_pixels(band_rows(shape) * shape.grid.out_width()),
        pitch(pitch_of(most_pixels)), shape_(shape), x_(x),
        patches_(shape.taps() * pitch) {
    taps_.fill(1, shape.taps(), [&](Index, Index k) { return patches_.at(k * pitch); });
  }

  const float* const* unfold(Index band) {
    const Grid grid = shape_.grid;
    const Index n = band / per_sample(shape_), columns = grid.out_width();
    const Index top = band % per_sample(shape_) * band_rows(shape_);
    const Index end = std::min(top + band_rows(shape_), grid.out_height());
    pixels = (end - top) * columns;
    at_ = n * shape_.out * grid.out_pixels() + top * columns;
    for (Index k = 0; k < shape_.taps(); ++k) {
      const Index dy = k / 3 % 3 - 1, dx = k % 3 - 1;
      // The first output row and column whose tap is inside the image, and the input that remains.
      const Index h = std::max<Index>(top, dy < 0), w = dx < 0;
      const Index y = h * grid.stride + dy, x = w * grid.stride + dx;
      const Index height = std::min(grid.height, (end - 1) * grid.stride + dy + 1) - y;
      const Index width = std::min(grid.width, (columns - 1) * grid.stride + dx + 1) - x;
      float* patch = patches_.at(k * pitch);
      std::fill_n(patch, pixels, 0.0f);
      if (height > 0 && width > 0)
        micro().subsample(x_ + (n * shape_.in + k / 9) * grid.pixels() + y * grid.width + x,
                          {height, width, grid.stride}, grid.width,
                          patch + (h - top) * columns + w, columns);
    }
    return taps_[0];
  }

  // Where the band last unfolded starts in an output channel.
  Index out_at(Index channel) const { return at_ + channel * shape_.grid.out_pixels(); }

  const Index most_pixels, pitch;
  Index pixels = 0;  // in the band last unfolded

 private:
  const StemShape& shape_;
  const float* x_;
  Index at_ = 0;
  Workspace<float> patches_;
  InputRows taps_;
};

MomentSums patch_moments(const StemShape& shape, const float* x) {
  const Index tasks = Im2col::count(shape), taps = shape.taps();
  ThreadSums sum_totals(tasks, taps), product_totals(tasks, taps * taps);
  parallel(tasks, [&](Index worker, Index begin, Index end) {
    double *own_sums = sum_totals.of(worker), *own_products = product_totals.of(worker);
    Im2col im2col(shape, x);
    MomentAccumulator moments(taps, im2col.most_pixels, 1);
    for (Index band = begin; band < end; ++band) {
      const float* const* rows = im2col.unfold(band);
      moments.add(rows, 1, im2col.pixels, own_sums, own_products);
    }
  });
  return {shape.batch * shape.grid.out_pixels(), sum_totals.take(), product_totals.take()};
}

}  // namespace

void stem(const StemShape& shape, const float* x, const ConvBn& layer, float* out) {
  if (layer.norm.use_batch_stats) compute_batch_stats(layer, patch_moments(shape, x));
  prefer_huge_pages(out, shape.batch * shape.out * shape.grid.out_pixels());
  const FoldedConvBn folded(layer);
  parallel(Im2col::count(shape), [&](Index, Index begin, Index end) {
    Im2col im2col(shape, x);
    OutputRows targets;
    for (Index band = begin; band < end; ++band) {
      const float* const* rows = im2col.unfold(band);
      targets.fill(1, shape.out, [&](Index, Index c) { return out + im2col.out_at(c); });
      micro().gemm({.weight = folded.weight.at(), .row_stride = shape.taps(), .depth_stride = 1,
                    .rows = shape.out, .depth = shape.taps(), .pixels = im2col.pixels, .src = rows,
                    .dst = targets[0], .bias = folded.bias.at(), .relu = true});
    }
  });
}

void stem_grad(const StemShape& shape, const float* grad, const float* out, const float* x,
               const ConvBn& layer, ConvBnGrads grads) {
  const MicroKernels& kernels = micro();
  const Index tasks = Im2col::count(shape);
  ThreadSums weight_totals(tasks, shape.out * shape.taps()), bias_totals(tasks, shape.out);
  parallel(tasks, [&](Index worker, Index begin, Index end) {
    double *own_dw = weight_totals.of(worker), *own_db = bias_totals.of(worker);
    Im2col im2col(shape, x);
    Workspace<float> dy(shape.out * im2col.pitch);
    InputRows dy_rows;
    for (Index band = begin; band < end; ++band) {
      const float* const* rows = im2col.unfold(band);
      dy_rows.fill(1, shape.out, [&](Index, Index c) {
        float* row = dy.at(c * im2col.pitch);
        kernels.relu_grad(grad + im2col.out_at(c), out + im2col.out_at(c), im2col.pixels, row);
        return row;
      });
      kernels.sum_rows(dy_rows[0], 1, shape.out, im2col.pixels, own_db);
      kernels.weight_grad({.a = dy_rows[0], .b = rows, .a_rows = shape.out, .b_rows = shape.taps(),
                           .samples = 1, .pixels = im2col.pixels, .out = own_dw});
    }
  });
  conv_bn_grads(layer, weight_totals.take(), bias_totals.take(), grads);
}

}  // namespace lit_shift::cpu
