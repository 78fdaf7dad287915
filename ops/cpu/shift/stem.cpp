// The stem: out = relu(conv3x3(x) + bias), with batch-norm folded into weight and bias.
//
// A band of output rows is unfolded into 9*in rows in cache, which makes it a 1x1 convolution. As
// in a block, batch-norm's statistics come from the moments of those rows, so the output is
// written once and nothing else is saved for the backward pass.
#include "norm.h"

namespace lit_shift::cpu {
namespace {

// Cuts the batch into bands of about a thousand output pixels, and unfolds one at a time.
class Bands {
 public:
  static Index band_rows(const StemShape& shape) {
    return std::clamp<Index>(1024 / shape.grid.out_width(), 1, shape.grid.out_height());
  }
  static Index per_sample(const StemShape& shape) {
    return ceil_div(shape.grid.out_height(), band_rows(shape));
  }
  static Index count(const StemShape& shape) { return shape.batch * per_sample(shape); }

  Bands(const StemShape& shape, const float* x)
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
  Scratch<float> patches_;
  Sources taps_;
};

MomentSums patch_moments(const StemShape& shape, const float* x) {
  const Index tasks = Bands::count(shape), taps = shape.taps();
  Totals sum_totals(tasks, taps), product_totals(tasks, taps * taps);
  parallel(tasks, [&](Index worker, Index begin, Index end) {
    double *own_sums = sum_totals.of(worker), *own_products = product_totals.of(worker);
    Bands bands(shape, x);
    Moments moments(taps, bands.most_pixels, 1);
    for (Index band = begin; band < end; ++band) {
      const float* const* rows = bands.unfold(band);
      moments.add(rows, 1, bands.pixels, own_sums, own_products);
    }
  });
  return {shape.batch * shape.grid.out_pixels(), sum_totals.take(), product_totals.take()};
}

}  // namespace

void stem(const StemShape& shape, const float* x, const ConvNorm& layer, float* out) {
  if (layer.norm.measure) measure(layer, patch_moments(shape, x));
  prefer_huge_pages(out, shape.batch * shape.out * shape.grid.out_pixels());
  const Folded folded(layer);
  parallel(Bands::count(shape), [&](Index, Index begin, Index end) {
    Bands bands(shape, x);
    Targets targets;
    for (Index band = begin; band < end; ++band) {
      const float* const* rows = bands.unfold(band);
      targets.fill(1, shape.out, [&](Index, Index c) { return out + bands.out_at(c); });
      Product job{folded.weight.at(), shape.taps(), 1,    shape.out,
                  shape.taps(),       bands.pixels, rows, targets[0]};
      job.bias = folded.bias.at();
      job.relu = true;
      micro().multiply(job);
    }
  });
}

void stem_grad(const StemShape& shape, const float* grad, const float* out, const float* x,
               const ConvNorm& layer, LayerGrads grads) {
  const Micro& kernels = micro();
  const Index tasks = Bands::count(shape);
  Totals weight_totals(tasks, shape.out * shape.taps()), bias_totals(tasks, shape.out);
  parallel(tasks, [&](Index worker, Index begin, Index end) {
    double *own_dw = weight_totals.of(worker), *own_db = bias_totals.of(worker);
    Bands bands(shape, x);
    Scratch<float> dy(shape.out * bands.pitch);
    Sources dy_rows;
    for (Index band = begin; band < end; ++band) {
      const float* const* rows = bands.unfold(band);
      dy_rows.fill(1, shape.out, [&](Index, Index c) {
        float* row = dy.at(c * bands.pitch);
        kernels.relu_grad(grad + bands.out_at(c), out + bands.out_at(c), bands.pixels, row);
        return row;
      });
      kernels.sum_rows(dy_rows[0], 1, shape.out, bands.pixels, own_db);
      kernels.correlate({dy_rows[0], rows, shape.out, shape.taps(), 1, bands.pixels, own_dw});
    }
  });
  unfold_grads(layer, weight_totals.take(), bias_totals.take(), grads);
}

}  // namespace lit_shift::cpu
