// The forward pass of a chain of blocks; `BlockOf` has the formula. Maps are NCHW here, and a chain's
// last, wide blocks go to nhwc/.
//
// Each batch-norm needs the whole batch before it can be applied, which makes two passes over memory for
// each block. A task in either is one group of one sample.
//   1. `branch_forward`:  z = w2 shift(relu(w1 x + b1)), with the first batch-norm folded into w1 and b1
//      (batch_norm.h) and the wide map between the convolutions kept in cache (mid_tile.h). It also sums
//      the second batch-norm's statistics.
//   2. `lazy_output`:  out = norm(z) + x, or [pool(x), norm(z)] with each part written in place, through
//      any ReLU. It runs inside the next block's `map_moments`, which reads each piece while it is in cache.
#include "first_conv.h"
#include "nhwc/nhwc.h"

namespace lit_shift::cpu {
namespace {

// Adds a plane's sum and sum of squares; the squares are taken about its own mean.
void add_sums(const float* const* planes, Index rows, Index pixels, std::vector<double>& totals,
              double* sums) {
  totals.assign(rows, 0.0);
  micro().sum_rows(planes, 1, rows, pixels, totals.data());
  for (Index r = 0; r < rows; ++r) {
    const double mean = float(totals[r] / pixels);
    sums[2 * r] += mean * pixels;
    sums[2 * r + 1] += micro().squared_deviations(planes[r], pixels, mean) + mean * mean * pixels;
  }
}

void branch_forward(const Block& block) {
  const BlockShape& shape = block.shape;
  const FoldedConvBn folded(block.layer1);
  const MidTiles tiles(shape, 1);
  const Index depth = shape.mid / shape.groups, rows = shape.branch / shape.groups;
  const Index pixels = shape.grid.out_pixels(), tasks = shape.batch * shape.groups;
  const Index inputs = shape.in / shape.groups * shape.grid.pixels();
  ThreadSums totals(tasks, shape.branch * 2);
  parallel(tasks, [&](Index worker, Index begin, Index end) {
    double* sums = totals.of(worker);
    Prefetch prefetch;
    FirstConv first_conv(block, folded, tiles, 1, prefetch);
    OutputRows targets;
    std::vector<double> spare;
    for (Index task = begin; task < end; ++task) {
      const Index n = task / shape.groups, group = task % shape.groups, first = group * rows;
      float* z = block.z + task * rows * pixels;
      // A group reads its own inputs and the next group's, so the task after this one needs those
      // two groups ahead.
      prefetch.clear();
      prefetch.add(z, rows * pixels);
      if (task + 2 < tasks) prefetch.add(block.x + (task + 2) * inputs, inputs);
      targets.fill(1, rows, [&](Index, Index r) { return z + r * pixels; });
      micro(shape).gemm({.weight = block.layer2.weight + first * depth, .row_stride = depth, .depth_stride = 1,
                         .rows = rows, .depth = depth, .pixels = pixels,
                         .src = first_conv.compute(tiles.all[group], n, 1)[0], .dst = targets[0],
                         .prefetch = &prefetch});
      if (block.layer2.norm.use_batch_stats) add_sums(targets[0], rows, pixels, spare, sums + 2 * first);
    }
  });
  if (!block.layer2.norm.use_batch_stats) return;
  const std::vector<double> sums = totals.take();
  for (Index c = 0; c < shape.branch; ++c) {
    const double count = shape.batch * pixels, mean = sums[2 * c] / count;
    set_stats(block.layer2.norm, c, mean, sums[2 * c + 1] / count - mean * mean);
  }
}

// A block's output, to be made from x and z.
LazyMap lazy_output(const Block& block) {
  const BlockShape& shape = block.shape;
  const Index channels = shape.shortcut + shape.branch, rows = channels / shape.groups;
  const Index pixels = shape.grid.out_pixels();
  std::vector<ChannelAffine> norms;
  for (Index c = 0; c < shape.branch; ++c) norms.emplace_back(block.layer2.norm, c);

  const auto compute = [&block, &shape, rows, pixels, norms](Index n, Index group) {
    const MicroKernels& kernels = micro();
    const double branch_scale = branch_scale_of(block, n);
    for (Index c = group * rows; c < (group + 1) * rows; ++c) {
      float* out = block.out + shape.out_at(n, c);
      if (const Index b = c - shape.shortcut; b >= 0) {
        kernels.bn_add(block.z + shape.branch_at(n, b), pixels, branch_scale * norms[b].scale,
                       branch_scale * norms[b].shift, shape.shortcut ? nullptr : block.x + shape.in_at(n, c),
                       shape.relu, out);
      } else {
        const float* source = block.x + shape.in_at(n, c);
        if (shape.grid.stride > 1) kernels.pool(source, shape.grid, out), source = out;
        if (source != out || shape.relu) kernels.bn_add(source, pixels, 1, 0, nullptr, shape.relu, out);
      }
    }
  };
  // Only z: the moments' arithmetic is too short to hide more.
  const auto prefetch_inputs = [&block, &shape, rows, pixels](Index n, Index group, Prefetch& prefetch) {
    if (const Index b = group * rows - shape.shortcut; b >= 0)
      prefetch.add(block.z + shape.branch_at(n, b), rows * pixels);
  };
  return {shape.batch, channels, shape.groups, pixels, block.out, compute, prefetch_inputs};
}

// The first block's input, which exists already.
LazyMap existing_input(const Block& block) {
  const BlockShape& shape = block.shape;
  const Index size = shape.in / shape.groups * shape.grid.pixels();
  const auto prefetch_inputs = [&block, &shape, size](Index n, Index group, Prefetch& prefetch) {
    prefetch.add(block.x + (n * shape.groups + group) * size, size);
  };
  return {shape.batch, shape.in, shape.groups, shape.grid.pixels(), block.x, [](Index, Index) {},
          prefetch_inputs};
}

void materialize(const LazyMap& map) {
  parallel_each(map.batch * map.groups, [&](Index task) { map.compute(task / map.groups, task % map.groups); });
}

void nchw_blocks(const std::vector<Block>& chain) {
  LazyMap x = existing_input(chain.front());
  for (const Block& block : chain) {
    prefer_huge_pages(block.z, block.shape.branch_at(block.shape.batch, 0));
    prefer_huge_pages(block.out, block.shape.out_at(block.shape.batch, 0));
    block.layer1.norm.use_batch_stats ? compute_batch_stats(block.layer1, map_moments(x)) : materialize(x);
    branch_forward(block);
    x = lazy_output(block);
  }
  materialize(x);
}

}  // namespace

void blocks(const std::vector<Block>& chain) {
  const auto split = chain.end() - nhwc::suitable_blocks(chain);
  if (split != chain.begin()) nchw_blocks({chain.begin(), split});
  if (split != chain.end()) nhwc::blocks({split, chain.end()});
}

}  // namespace lit_shift::cpu
