// Grouped 1x1 convolution of a shifted NCHW map, and its gradients:
//   out[n, o, h, w] = bias[o] + sum_k weight[o, k] * x[n, (c*P + offsets[c] + (h*W + w)*stride) mod C*P]
// where c is the k-th channel of o's group.
//
// One group of one sample is one GEMM, and the shifts are the addresses of the rows handed to it. Only a
// row that crosses the sample's end, or the pixels that a stride picks, are first copied to a row in cache.
// Shifted rows overlap, so for the input's gradient one thread owns each sample.
#include "kernels.h"
#include "rows.h"

namespace lit_shift::cpu {
namespace {

// One group's shifted rows, for up to `chunk` samples.
class ShiftedRows {
 public:
  ShiftedRows(const ConvShape& shape, Index chunk)
      : shape_(shape),
        depth_(shape.in / shape.groups),
        pixels_(shape.grid.pixels()),
        out_pixels_(shape.grid.out_pixels()),
        plane_(pixels_),
        packed_(chunk * depth_ * out_pixels_) {}

  const float* const* read(const float* x, Index first, Index samples, Index group) {
    return sources_.fill(samples, depth_, [&](Index s, Index k) -> const float* {
      const float* sample = x + (first + s) * shape_.in * pixels_;
      const ShiftedPlane span = locate(group, k);
      const float* row = sample + span.start;
      float* slot = packed_.at((s * depth_ + k) * out_pixels_);
      if (in_place(span)) return row;
      if (span.wraps()) span.read(sample, plane_.at()), row = plane_.at();
      micro().subsample(row, shape_.grid, shape_.grid.width, slot, shape_.grid.out_width());
      return slot;
    });
  }

  // Rows to which a gradient may be added; `flush` then completes `sample`.
  float* const* open(float* sample, Index group) {
    return targets_.fill(1, depth_, [&](Index, Index k) {
      const ShiftedPlane span = locate(group, k);
      if (in_place(span)) return sample + span.start;
      std::fill_n(packed_.at(k * out_pixels_), out_pixels_, 0.0f);
      return packed_.at(k * out_pixels_);
    });
  }

  void flush(float* sample, Index group) {
    for (Index k = 0; k < depth_; ++k) {
      const ShiftedPlane span = locate(group, k);
      if (in_place(span)) continue;
      const Grid grid = shape_.grid;
      float* row = span.wraps() ? plane_.at() : sample + span.start;
      if (span.wraps()) std::fill_n(row, pixels_, 0.0f);
      micro().subsample_grad(targets_[0][k], grid.out_width(), grid, grid.width, row);
      if (span.wraps()) span.add(row, sample);
    }
  }

 private:
  ShiftedPlane locate(Index group, Index k) const {
    const Index channel = group * depth_ + k;
    return {channel, shape_.shift.offsets[channel], shape_.in, pixels_};
  }

  bool in_place(const ShiftedPlane& span) const { return shape_.grid.stride == 1 && !span.wraps(); }

  const ConvShape& shape_;
  const Index depth_, pixels_, out_pixels_;
  Workspace<float> plane_, packed_;
  InputRows sources_;
  OutputRows targets_;
};

}  // namespace

void shift_conv(const ConvShape& shape, const float* x, const float* weight, const float* bias,
                float* out) {
  const Index depth = shape.in / shape.groups, rows = shape.out / shape.groups;
  parallel(shape.batch * shape.groups, [&](Index, Index begin, Index end) {
    ShiftedRows shifted(shape, 1);
    OutputRows targets;
    Prefetch prefetch;
    for (Index task = begin; task < end; ++task) {
      const Index n = task / shape.groups, group = task % shape.groups, first = group * rows;
      targets.fill(1, rows, [&](Index, Index r) { return out + shape.out_at(n, first + r); });
      prefetch.clear();
      if (const Index next = task + 1; next < end) {
        prefetch.add(x + next * depth * shape.grid.pixels(), depth * shape.grid.pixels());
        prefetch.add(out + shape.out_at(next / shape.groups, next % shape.groups * rows),
                     rows * shape.grid.out_pixels());
      }
      micro().gemm({.weight = weight + first * depth, .row_stride = depth, .depth_stride = 1, .rows = rows,
                    .depth = depth, .pixels = shape.grid.out_pixels(), .src = shifted.read(x, n, 1, group),
                    .dst = targets[0], .prefetch = &prefetch, .bias = bias ? bias + first : nullptr});
    }
  });
}

void shift_conv_input_grad(const ConvShape& shape, const float* grad, const float* weight,
                           float* dx) {
  const Index depth = shape.in / shape.groups, rows = shape.out / shape.groups;
  const Index length = shape.in * shape.grid.pixels();
  parallel(shape.batch, [&](Index, Index begin, Index end) {
    ShiftedRows shifted(shape, 1);
    InputRows sources;
    for (Index n = begin; n < end; ++n) {
      float* sample = dx + n * length;
      std::fill_n(sample, length, 0.0f);
      for (Index group = 0; group < shape.groups; ++group) {
        const Index first = group * rows;
        sources.fill(1, rows, [&](Index, Index r) { return grad + shape.out_at(n, first + r); });
        micro().gemm({.weight = weight + first * depth, .row_stride = 1, .depth_stride = depth,
                      .rows = depth, .depth = rows, .pixels = shape.grid.out_pixels(), .src = sources[0],
                      .dst = shifted.open(sample, group), .accumulate = true});
        shifted.flush(sample, group);
      }
    }
  });
}

void shift_conv_weight_grad(const ConvShape& shape, const float* grad, const float* x, float* dw) {
  const Index depth = shape.in / shape.groups, rows = shape.out / shape.groups;
  const Index pixels = shape.grid.out_pixels(), chunk = chunk_samples(depth, pixels);
  ThreadSums totals(shape.batch, shape.out * depth);
  parallel(shape.batch, [&](Index worker, Index begin, Index end) {
    double* sums = totals.of(worker);
    ShiftedRows shifted(shape, chunk);
    InputRows grads;
    for_chunks(begin, end, chunk, [&](Index n, Index samples) {
      for (Index group = 0; group < shape.groups; ++group) {
        grads.fill(samples, rows,
                   [&](Index s, Index r) { return grad + shape.out_at(n + s, group * rows + r); });
        micro().weight_grad({.a = shifted.read(x, n, samples, group), .b = grads[0], .a_rows = depth,
                             .b_rows = rows, .samples = samples, .pixels = pixels,
                             .out = sums + group * depth * rows});
      }
    });
  });
  write_transposed(totals.take(), depth, rows, dw);
}

}  // namespace lit_shift::cpu
