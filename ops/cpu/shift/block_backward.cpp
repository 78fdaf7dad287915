// The backward pass of a chain of blocks, again in two sweeps over memory for each block:
//   1. the next block's dx gains the part that flows through its batch statistics, and passes this
//      block's last ReLU to become dy; the second batch-norm sums dy and dy*(z - mean)
//   2. branch_grad
#include <optional>

#include "branch_grad.h"

namespace lit_shift::cpu {
namespace {

// Completes a block's dx, one group of one sample at a time.
class Completion {
 public:
  Completion(const Block& block, const BlockGrads& grads)
      : block_(block), dx_(grads.dx),
        extra_(block.first, grads.first, block.shape.batch * block.shape.grid.pixels()) {}

  void run(Index task, Sources& sources, Targets& targets, Prefetch& prefetch) const {
    const BlockShape& shape = block_.shape;
    const Index rows = block_.first.depth, pixels = shape.grid.pixels(), size = rows * pixels;
    const Index first = task % shape.groups * rows;
    sources.fill(1, rows, [&](Index, Index r) { return block_.x + task * size + r * pixels; });
    targets.fill(1, rows, [&](Index, Index r) { return dx_ + task * size + r * pixels; });
    prefetch.clear();
    if (task > 0) {
      prefetch.add(block_.x + (task - 1) * size, size);
      prefetch.add(dx_ + (task - 1) * size, size);
    }
    Product job{extra_.weight.at(first * rows), rows, 1, rows, rows, pixels, sources[0], targets[0],
                &prefetch};
    job.bias = extra_.bias.at(first);
    job.add = true;
    micro().multiply(job);
  }

 private:
  const Block& block_;
  float* dx_;
  StatisticsGrad extra_;
};

// Calls body(worker, n, group) for each group of each sample, after `pending` has completed it.
// It runs backwards, to meet in cache what the sweep before it touched last.
template <class Body>
void sweep(const BlockShape& shape, const std::optional<Completion>& pending, Body body) {
  parallel(shape.batch * shape.groups, [&](Index worker, Index begin, Index end) {
    Sources sources;
    Targets targets;
    Prefetch prefetch;
    for (Index task = end - 1; task >= begin; --task) {
      if (pending) pending->run(task, sources, targets, prefetch);
      body(worker, task / shape.groups, task % shape.groups);
    }
  });
}

// Writes dy and the second batch-norm's gradients, and returns the maps from dy to dz.
std::vector<NormGrad> output_grad(const Block& block, const float* grad, const BlockGrads& grads,
                                  const std::optional<Completion>& pending) {
  const Micro& kernels = micro();
  const BlockShape& shape = block.shape;
  const Norm& norm = block.second.norm;
  const Index pixels = shape.grid.out_pixels(), rows = (shape.shortcut + shape.branch) / shape.groups;
  Totals totals(shape.batch * shape.groups, shape.branch * 2);
  sweep(shape, pending, [&](Index worker, Index n, Index group) {
    double* sums = totals.of(worker);
    for (Index c = group * rows; c < (group + 1) * rows; ++c) {
      const Index at = shape.out_at(n, c), b = c - shape.shortcut;
      if (b < 0) {
        kernels.relu_grad(grad + at, block.out + at, pixels, grads.dy + at);
        continue;
      }
      double plane[2];
      kernels.norm_sums(grad + at, block.out + at, block.z + shape.branch_at(n, b), pixels,
                        norm.stats[b], grads.dy + at, plane);
      for (int i = 0; i < 2; ++i) sums[2 * b + i] += plane[i] * (block.keep ? block.keep[n] : 1);
    }
  });
  const std::vector<double> sums = totals.take();
  std::vector<NormGrad> maps;
  for (Index c = 0; c < shape.branch; ++c) {
    const Scaling channel(norm, c);
    const double dbeta = sums[2 * c], dgamma = sums[2 * c + 1] * channel.inverse_std;
    const double pull = norm.measure ? -channel.scale / (shape.batch * pixels) : 0;
    grads.second.gamma[c] = dgamma;
    grads.second.beta[c] = dbeta;
    maps.push_back({float(channel.scale), float(pull * dgamma * channel.inverse_std), norm.stats[c],
                    float(pull * dbeta)});
  }
  return maps;
}

}  // namespace

void blocks_grad(const std::vector<Block>& chain, const float* grad,
                 const std::vector<BlockGrads>& all_grads) {
  std::optional<Completion> pending;
  for (std::size_t i = chain.size(); i-- > 0;) {
    const Block& block = chain[i];
    const BlockGrads& grads = all_grads[i];
    prefer_huge_pages(grads.dx, block.shape.in_at(block.shape.batch, 0));
    branch_grad(block, grads, output_grad(block, grad, grads, pending));
    pending.reset();
    if (block.first.norm.measure) pending.emplace(block, grads);
    grad = grads.dx;
  }
  if (pending) sweep(chain.front().shape, pending, [](Index, Index, Index) {});
}

}  // namespace lit_shift::cpu
