// The backward pass of channels-last blocks, in the three steps of ../block_backward.cpp. As there, a block's
// third step runs inside the previous block's first, here a chunk of rows at a time.
#include <optional>

#include "nhwc.h"
#include "nhwc_branch_grad.h"

namespace lit_shift::cpu::nhwc {
namespace {

// Adds x A' + b to a block's dx.
class BatchStatsInputGrad {
 public:
  BatchStatsInputGrad(const Block& block, const BlockGrads& grads)
      : kernels_(kernels(block.shape)), x_(input_of(block)), dx_{grads.dx, block.shape.in},
        width_(block.layer1.depth), weights_(block.shape, block.shape.groups, width_, width_) {
    const BatchStatsConv conv(block.layer1, grads.layer1, block.shape.batch * block.shape.grid.pixels());
    bias_.assign(conv.bias.at(), conv.bias.at(block.shape.in));
    bias_.resize(block.shape.in + kernels().lanes);
    parallel_each(block.shape.groups, [&](Index group) {
      weights_.set_forward(group, conv.weight.at(group * width_ * width_), width_, width_);
    });
  }

  // It adds the next rows of its own maps, up to `end`, to the caller's prefetch.
  void run(Index first, Index rows, Index end, Prefetch& prefetch) const {
    prefetch_rows(prefetch, x_, first + rows, rows, end);
    prefetch_rows(prefetch, dx_, first + rows, rows, end);
    prefetch.spread_over(rows * x_.pitch * width_ / kernels_.step_macs);
    for (Index c = 0; c < x_.pitch; c += width_)
      kernels_.conv({.x = x_.at(first, c), .weight = weights_[c / width_], .c = dx_.at(first, c), .rows = rows,
                     .columns = width_, .depth = width_, .epilogue = Epilogue::kAdd, .bias = &bias_[c],
                     .prefetch = &prefetch});
  }

 private:
  const NhwcKernels& kernels_;
  const ConstRows x_;
  const MutableRows dx_;
  const Index width_;
  PackedWeights weights_;
  std::vector<float> bias_;
};

using Pending = std::optional<BatchStatsInputGrad>;

// The last block's out and gradient are NCHW. This takes the gradient through any ReLU, into dy.
void enter(const Block& block, const float* grad, float* dy) {
  const Index pixels = block.shape.grid.out_pixels(), channels = output_of(block).pitch, size = pixels * channels;
  parallel(block.shape.batch, [&](Index, Index begin, Index end) {
    const Workspace<float> spare(size);
    for (Index at = begin * size; at < end * size; at += size) {
      if (block.shape.relu) micro().relu_grad(grad + at, block.out + at, size, spare.at());
      kernels().transpose({block.shape.relu ? spare.at() : grad + at, pixels}, channels, pixels, {dy + at, channels});
    }
  });
}

// Completes dy in place, writes the second batch-norm's gradients, and returns each channel's map from dy to dz.
std::vector<BnGradCoefficients> output_grad(const Block& block, const BlockGrads& grads, const Pending& pending,
                                            bool is_last) {
  const BlockShape& shape = block.shape;
  const Index pixels = shape.grid.out_pixels(), count = shape.batch * pixels;
  const MutableRows out = output_of(block), dy{grads.dy, out.pitch};
  const bool masks = shape.relu && !is_last;
  ThreadSums totals(count, 2 * shape.branch);
  parallel(count, [&](Index worker, Index begin, Index end) {
    PartialSums sums(2 * shape.branch, totals.of(worker));
    Prefetch prefetch;
    for_chunks(begin, end, kChunkRows, [&](Index first, Index rows) {
      prefetch.clear();
      prefetch_rows(prefetch, branch_of(block), first, rows, end);
      if (pending) pending->run(first, rows, end, prefetch);
      if (masks && shape.shortcut) kernels().relu_grad(dy.at(first), out.at(first), rows, shape.shortcut);
      for_samples(first, rows, pixels, [&](Index n, Index row, Index own) {
        kernels().bn_grad_sums(dy.at(row, shape.shortcut), masks ? out.at(row, shape.shortcut) : MutableRows{},
                               branch_of(block).at(row), own, shape.branch, block.layer2.norm.stats,
                               branch_scale_of(block, n), sums.at(), sums.at(shape.branch));
      });
      sums.count(rows);
    });
  });
  return bn_grads(block.layer2.norm, totals.take(), count, grads.layer2);
}

// Completes the first block's dx, and turns it to NCHW.
void leave(const BlockShape& shape, const Pending& pending, float* dx) {
  const Index pixels = shape.grid.pixels();
  parallel(shape.batch, [&](Index, Index begin, Index end) {
    const Workspace<float> spare(pixels * shape.in);
    Prefetch prefetch;
    for (Index n = begin; n < end; ++n) {
      for_chunks(n * pixels, (n + 1) * pixels, kChunkRows, [&](Index first, Index rows) {
        prefetch.clear();
        if (pending) pending->run(first, rows, end * pixels, prefetch);
      });
      to_nchw(dx + shape.in_at(n, 0), pixels, shape.in, spare);
    }
  });
}

}  // namespace

void blocks_grad(std::vector<Block> chain, const float* grad, const std::vector<BlockGrads>& all_grads) {
  const TransposedInput input(chain.front());
  const BlockShape& first = chain.front().shape;
  parallel(first.batch * first.grid.pixels(), [&](Index, Index begin, Index end) {
    for_chunks(begin, end, kChunkRows, [&](Index row, Index rows) { input.compute(row, rows); });
  });
  enter(chain.back(), grad, all_grads.back().dy);
  Pending pending;
  for (std::size_t i = chain.size(); i-- > 0;) {
    const Block& block = chain[i];
    const BlockGrads& grads = all_grads[i];
    prefer_huge_pages(grads.dx, block.shape.in_at(block.shape.batch, 0));
    nhwc::branch_grad(block, grads, output_grad(block, grads, pending, i + 1 == chain.size()));
    pending.reset();
    if (block.layer1.norm.use_batch_stats) pending.emplace(block, grads);
  }
  leave(first, pending, all_grads.front().dx);
}

}  // namespace lit_shift::cpu::nhwc
