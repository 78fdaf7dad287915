// The backward pass of a chain of blocks; `BlockOf` has the forward formula. Maps are NCHW here, and
// a chain's last, wide blocks go to nhwc/.
//
// From the last block to the first, with `grad` the gradient of the block's output:
//   1. `output_grad`:  dy = grad through any ReLU;  dbeta2 = sum dy;  dgamma2 = sum dy * (z - mean) / std.
//      The sums are over the branch's channels, with each sample weighted by its branch_scale.
//   2. `branch_grad`:  dz from dy and z; then the gradients of w2, w1, gamma1 and beta1; and
//      dx = the shortcut's gradient + w1' dmid, with the first batch-norm folded into w1.
//   3. `BatchStatsInputGrad`:  dx += A x + b, the part that flows through the first batch-norm's batch
//      statistics. A and b follow from dgamma1 and dbeta1. This dx is the previous block's `grad`.
//
// Step 2 needs step 1's sums over the whole batch, and step 3 needs step 2's. But step 3 runs inside the
// previous block's step 1, one group of one sample at a time, so a block takes two passes over memory.
#include <optional>

#include "branch_grad.h"
#include "nhwc/nhwc.h"

namespace lit_shift::cpu {
namespace {

// Adds A x + b to a block's dx, one group of one sample at a time.
class BatchStatsInputGrad {
 public:
  BatchStatsInputGrad(const Block& block, const BlockGrads& grads)
      : block_(block), dx_(grads.dx),
        conv_(block.layer1, grads.layer1, block.shape.batch * block.shape.grid.pixels()) {}

  void run(Index task, InputRows& sources, OutputRows& targets, Prefetch& prefetch) const {
    const BlockShape& shape = block_.shape;
    const Index rows = block_.layer1.depth, pixels = shape.grid.pixels(), size = rows * pixels;
    const Index first = task % shape.groups * rows;
    sources.fill(1, rows, [&](Index, Index r) { return block_.x + task * size + r * pixels; });
    targets.fill(1, rows, [&](Index, Index r) { return dx_ + task * size + r * pixels; });
    prefetch.clear();
    if (task > 0) {
      prefetch.add(block_.x + (task - 1) * size, size);
      prefetch.add(dx_ + (task - 1) * size, size);
    }
    micro().gemm({.weight = conv_.weight.at(first * rows), .row_stride = rows, .depth_stride = 1,
                  .rows = rows, .depth = rows, .pixels = pixels, .src = sources[0], .dst = targets[0],
                  .prefetch = &prefetch, .bias = conv_.bias.at(first), .accumulate = true});
  }

 private:
  const Block& block_;
  float* dx_;
  BatchStatsConv conv_;
};

// Calls body(worker, n, group) for each group of each sample, after `pending` has run on it.
// It runs backwards, to meet in cache what the pass before it touched last.
template <class Body>
void for_each_group(const BlockShape& shape, const std::optional<BatchStatsInputGrad>& pending, Body body) {
  parallel(shape.batch * shape.groups, [&](Index worker, Index begin, Index end) {
    InputRows sources;
    OutputRows targets;
    Prefetch prefetch;
    for (Index task = end - 1; task >= begin; --task) {
      if (pending) pending->run(task, sources, targets, prefetch);
      body(worker, task / shape.groups, task % shape.groups);
    }
  });
}

// Writes dy and the second batch-norm's gradients, and returns each channel's map from dy to dz.
std::vector<BnGradCoefficients> output_grad(const Block& block, const float* grad, const BlockGrads& grads,
                                            const std::optional<BatchStatsInputGrad>& pending) {
  const MicroKernels& kernels = micro();
  const BlockShape& shape = block.shape;
  const BatchNorm& norm = block.layer2.norm;
  const Index pixels = shape.grid.out_pixels(), rows = (shape.shortcut + shape.branch) / shape.groups;
  ThreadSums totals(shape.batch * shape.groups, shape.branch * 2);
  for_each_group(shape, pending, [&](Index worker, Index n, Index group) {
    double* sums = totals.of(worker);
    for (Index c = group * rows; c < (group + 1) * rows; ++c) {
      const Index at = shape.out_at(n, c), b = c - shape.shortcut;
      const float* relu_out = shape.relu ? block.out + at : nullptr;
      if (b < 0) {
        kernels.relu_grad(grad + at, relu_out, pixels, grads.dy + at);
        continue;
      }
      double plane[2];
      kernels.bn_grad_sums(grad + at, relu_out, block.z + shape.branch_at(n, b), pixels,
                           norm.stats[b], grads.dy + at, plane);
      for (int i = 0; i < 2; ++i) sums[i * shape.branch + b] += plane[i] * branch_scale_of(block, n);
    }
  });
  return bn_grads(norm, totals.take(), shape.batch * pixels, grads.layer2);
}

void nchw_blocks_grad(const std::vector<Block>& chain, const float* grad, const std::vector<BlockGrads>& all_grads) {
  std::optional<BatchStatsInputGrad> pending;
  for (std::size_t i = chain.size(); i-- > 0;) {
    const Block& block = chain[i];
    const BlockGrads& grads = all_grads[i];
    prefer_huge_pages(grads.dx, block.shape.in_at(block.shape.batch, 0));
    branch_grad(block, grads, output_grad(block, grad, grads, pending));
    pending.reset();
    if (block.layer1.norm.use_batch_stats) pending.emplace(block, grads);
    grad = grads.dx;
  }
  if (pending) for_each_group(chain.front().shape, pending, [](Index, Index, Index) {});
}

}  // namespace

void blocks_grad(const std::vector<Block>& chain, const float* grad, const std::vector<BlockGrads>& grads) {
  const std::size_t split = chain.size() - nhwc::suitable_blocks(chain);
  if (split < chain.size()) {
    nhwc::blocks_grad({chain.begin() + split, chain.end()}, grad, {grads.begin() + split, grads.end()});
    grad = grads[split].dx;
  }
  if (split > 0) nchw_blocks_grad({chain.begin(), chain.begin() + split}, grad, grads);
}

}  // namespace lit_shift::cpu
