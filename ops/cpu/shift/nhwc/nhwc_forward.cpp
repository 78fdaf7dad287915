// The forward pass of channels-last blocks. It makes ../block_forward.cpp's two passes over memory for each
// block, in chunks of rows:
//   1. `branch_forward`:  z = shifted mid x w2', group by group, and the second batch-norm's statistics.
//   2. `lazy_output`:  the block's out, inside the next block's `input_moments`.
//
// Statistics are summed about a pivot from the data, so that a large mean does not cancel their digits.
#include "nhwc.h"
#include "shifted_mid.h"

namespace lit_shift::cpu::nhwc {
namespace {

// Adds each channel's sum, and then each one's sum of squares, over a chunk of z.
void add_sums(ConstRows z, Index rows, Index channels, std::vector<float>& spare, double* totals) {
  spare.assign(2 * channels, 0.0f);
  kernels().column_moments(z, rows, channels, z[0], spare.data(), spare.data() + channels);
  for (Index c = 0; c < channels; ++c) {
    const double pivot = z[0][c], sum = spare[c];
    totals[c] += sum + rows * pivot;
    totals[channels + c] += spare[channels + c] + pivot * (2 * sum + rows * pivot);
  }
}

void branch_forward(const Block& block) {
  const BlockShape& shape = block.shape;
  const BatchNorm& norm = block.layer2.norm;
  const MidPlan plan(block, false);
  const Index depth = plan.depth, width = shape.branch / shape.groups, count = shape.batch * shape.grid.out_pixels();
  const Index stride = shape.grid.stride * shape.grid.stride;  // rows of x to one of z, roughly
  const NhwcKernels& gemms = kernels(shape);
  PackedWeights weights(shape, shape.groups, depth, width);
  parallel_each(shape.groups, [&](Index group) {
    weights.set_forward(group, block.layer2.weight + group * width * depth, width, depth);
  });
  ThreadSums totals(count, 2 * shape.branch);
  parallel(count, [&](Index worker, Index begin, Index end) {
    double* sums = totals.of(worker);
    Prefetch prefetch;
    ShiftedMid mid(plan, input_of(block), prefetch);
    std::vector<float> spare;
    for_chunks(begin, end, kChunkRows, [&](Index first, Index rows) {
      const MutableRows z = branch_of(block).at(first);
      prefetch.clear();
      prefetch_rows(prefetch, input_of(block), (first + rows) * stride + plan.reach, rows * stride,
                    shape.batch * shape.grid.pixels());
      prefetch_rows(prefetch, branch_of(block), first + rows, rows, end);
      prefetch.spread_over(rows * shape.mid * (plan.inputs + width) / gemms.step_macs, plan.saved_size(rows));
      for (Index group = 0; group < shape.groups; ++group)
        gemms.conv({.x = mid.get(group, first, rows), .weight = weights[group], .c = z.at(0, group * width),
                    .rows = rows, .columns = width, .depth = depth, .prefetch = &prefetch});
      if (norm.use_batch_stats) add_sums(z, rows, shape.branch, spare, sums);
    });
  });
  if (!norm.use_batch_stats) return;
  const std::vector<double> sums = totals.take();
  for (Index c = 0; c < shape.branch; ++c) {
    const double mean = sums[c] / count;
    set_stats(norm, c, mean, sums[shape.branch + c] / count - mean * mean);
  }
}

// A map whose rows are computed just before they are read.
struct LazyRows {
  std::function<void(Index first, Index rows)> compute;
  std::function<void(Prefetch&, Index first, Index rows, Index end)> prefetch_inputs;
};

LazyRows lazy_output(const Block& block) {
  std::vector<float> scale, shift;
  for (Index c = 0; c < block.shape.branch; ++c) {
    const ChannelAffine norm(block.layer2.norm, c);
    scale.push_back(norm.scale), shift.push_back(norm.shift);
  }
  const auto compute = [&block, scale, shift](Index first, Index rows) {
    const BlockShape& shape = block.shape;
    const Index pixels = shape.grid.out_pixels();
    const ConstRows x = input_of(block);
    for_samples(first, rows, pixels, [&](Index n, Index row, Index count) {
      const MutableRows out = output_of(block).at(row);
      if (shape.grid.stride > 1)
        kernels().pool(x.at(n * shape.grid.pixels()), shape.grid, row % pixels, count, shape.in, shape.relu, out);
      else if (shape.shortcut)
        kernels().copy(x.at(row), count, shape.in, shape.relu, out);
      kernels().bn_add(branch_of(block).at(row), count, shape.branch, scale.data(), shift.data(),
                       branch_scale_of(block, n), shape.shortcut ? ConstRows{} : x.at(row), shape.relu,
                       out.at(0, shape.shortcut));
    });
  };
  const auto prefetch_inputs = [&block](Prefetch& prefetch, Index first, Index rows, Index end) {
    prefetch_rows(prefetch, output_of(block), first, rows, end);
    prefetch_rows(prefetch, branch_of(block), first, rows, end);
    if (block.shape.grid.stride == 1) prefetch_rows(prefetch, input_of(block), first, rows, end);
  };
  return {compute, prefetch_inputs};
}

// Computes the block's input, and returns the moments of each group of its channels.
MomentSums input_moments(const Block& block, const LazyRows& map) {
  const BlockShape& shape = block.shape;
  const Index count = shape.batch * shape.grid.pixels(), width = shape.in / shape.groups;
  const ConstRows x = input_of(block);
  const NhwcKernels& gemms = kernels(shape);
  ThreadSums sum_totals(count, shape.in), product_totals(count, shape.in * width);
  parallel(count, [&](Index worker, Index begin, Index end) {
    double *sums = sum_totals.of(worker), *products = product_totals.of(worker);
    std::vector<float> pivot(shape.in);
    {
      PartialSums own_sums(shape.in, sums), own_products(shape.in * width, products, PartialSums::kGemmRows);
      const Matrix centred(kChunkRows, width);
      Prefetch prefetch;
      for_chunks(begin, end, kChunkRows, [&](Index first, Index rows) {
        map.compute(first, rows);
        if (first == begin) {
          kernels().column_sums(x.at(first), rows, shape.in, pivot.data());
          for (float& mean : pivot) mean /= rows;
        }
        prefetch.clear();
        map.prefetch_inputs(prefetch, first + rows, rows, end);
        prefetch.spread_over(rows * shape.in * width / 2 / gemms.step_macs);
        for (Index c = 0; c < shape.in; c += width) {
          kernels().centre(x.at(first, c), rows, width, &pivot[c], centred.at(), own_sums.at(c));
          gemms.outer_products({.a = centred.at(), .b = centred.at(), .c = {own_products.at(c * width), width},
                                .rows = width, .columns = width, .depth = rows, .prefetch = &prefetch,
                                .lower = true});
        }
        own_sums.count(rows), own_products.count(rows);
      });
    }
    // From moments about the pivot to moments about zero.
    const double rows = end - begin;
    for (Index i = 0; i < shape.in; ++i)
      for (Index k = 0, j = i - i % width; j <= i; ++k, ++j)
        products[i * width + k] += pivot[i] * (sums[j] + rows * pivot[j]) + pivot[j] * sums[i];
    for (Index i = 0; i < shape.in; ++i) sums[i] += rows * pivot[i];
  });
  return {count, sum_totals.take(), product_totals.take()};
}

}  // namespace

void blocks(std::vector<Block> chain) {
  const TransposedInput input(chain.front());
  LazyRows x{[&](Index first, Index rows) { input.compute(first, rows); }, [](Prefetch&, Index, Index, Index) {}};
  for (const Block& block : chain) {
    const BlockShape& shape = block.shape;
    prefer_huge_pages(block.z, shape.branch_at(shape.batch, 0));
    if (block.saved_mid) prefer_huge_pages(block.saved_mid, shape.saved_mid_size());
    prefer_huge_pages(block.out, shape.out_at(shape.batch, 0));
    if (block.layer1.norm.use_batch_stats) {
      compute_batch_stats(block.layer1, input_moments(block, x));
    } else {
      parallel(shape.batch * shape.grid.pixels(),
               [&](Index, Index begin, Index end) { for_chunks(begin, end, kChunkRows, x.compute); });
    }
    branch_forward(block);
    x = lazy_output(block);
  }
  const MutableRows out = output_of(chain.back());
  const Index pixels = chain.back().shape.grid.out_pixels();
  parallel(chain.back().shape.batch, [&](Index, Index begin, Index end) {
    const Workspace<float> spare(pixels * out.pitch);
    for (Index n = begin; n < end; ++n) {
      x.compute(n * pixels, pixels);
      to_nchw(out[n * pixels], pixels, out.pitch, spare);
    }
  });
}

}  // namespace lit_shift::cpu::nhwc
