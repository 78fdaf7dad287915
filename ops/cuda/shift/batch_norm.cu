// Batch-norm's forward pass, on NCHW maps:
//   out = branch_scale * (gamma * (x - mean) / std + beta) + residual,  and then any ReLU.
//
// The convolution's epilogue leaves each channel's sums of x and x^2 in parts, and whichever kernel comes
// next adds them up, which saves a launch. The tiling is that of elementwise.cuh.
#include "batch_norm.h"

#include "elementwise.cuh"

namespace lit_shift::cuda {
namespace {

// For a whole warp. `inverse_count` is one over the number of values.
LIT_SHIFT_DEVICE Affine finalize_stats(const BatchNorm& norm, const PartialSums& moments, double inverse_count,
                                       int c, bool writes) {
  if (!moments.data) return affine_of(norm, c);
  const SumPair sums = moments.total(c);
  const double mean = sums.first * inverse_count, spread = sums.second * inverse_count - mean * mean;
  const float variance = spread < 0 ? 0 : spread;
  if (writes) norm.stats[c] = mean, norm.stats[norm.channels + c] = variance;
  return affine_of(norm, c, mean, variance);
}

// A warp for each channel.
LIT_SHIFT_KERNEL affine_kernel(const BatchNorm norm, const PartialSums moments, double inverse_count, Affine* table) {
  wait_then_start_next();
  const int c = thread_index() / kWarp;
  if (c >= norm.channels) return;
  const Affine affine = finalize_stats(norm, moments, inverse_count, c, threadIdx.x % kWarp == 0);
  if (threadIdx.x % kWarp == 0) table[c] = affine;
}

template <class T>
LIT_SHIFT_ELEMENTWISE bn_add_kernel(const ElementwiseLoop<T> loop, const BnInput<T> layer, const PartialSums moments,
                                    double inverse_count, const Planes<T> residual, bool relu, const Planes<T> out) {
  wait_then_start_next();
  const int c = loop.channel();
  if (threadIdx.x < kWarp) {
    const Affine own = finalize_stats(layer.norm, moments, inverse_count, c, loop.part() == 0 && threadIdx.x == 0);
    if (threadIdx.x == 0) shared<Affine>() = own;
  }
  __syncthreads();
  const Affine affine = shared<Affine>();
  for (const ChunkPosition pos : loop) {
    const Chunk x = layer.x.load(pos, c), other = residual.data ? residual.load(pos, c) : Chunk{};
    const float factor = layer.branch_scale ? layer.branch_scale[pos.sample] : 1;
    FloatChunk<T> y(x), added(other);
    LIT_SHIFT_EACH_PIXEL(j) y[j] = factor * affine(y[j]) + added[j];
    out.store(pos, c, relu ? y.relu_rounded() : y.rounded());
  }
}

}  // namespace

Workspace<Affine> affine_table(const BatchNorm& norm, PartialSums moments, Index count) {
  Workspace<Affine> table(norm.channels);
  launch<kEarly>(affine_kernel, ceil_div(norm.channels, kWarps), 0, norm, moments, 1.0 / count, table.at());
  return table;
}

template <class T>
void bn_add(const BnInput<T>& layer, PartialSums moments, const Planes<T>& residual, bool relu, const Planes<T>& out) {
  const ElementwiseLoop<T> loop(layer.batch, layer.norm.channels, out.pixels);
  launch<kEarly>(bn_add_kernel<T>, loop.blocks(), sizeof(Affine), loop, layer, moments,
                 1.0 / (layer.batch * out.pixels), residual, relu, out);
}

#define INSTANTIATE(T) template void bn_add(const BnInput<T>&, PartialSums, const Planes<T>&, bool, const Planes<T>&);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)
#undef INSTANTIATE

}  // namespace lit_shift::cuda
