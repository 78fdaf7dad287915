// Batch-norm's forward pass. A convolution's epilogue leaves the moments in parts, and whichever
// kernel comes next adds them up.
#include "norm.h"

#include "sweep.cuh"

namespace lit_shift::cuda {
namespace {

// For a whole warp. `share` is one over the number of values.
LIT_SHIFT_DEVICE Affine measured(const Norm& norm, const PartialSums& moments, double share, int c, bool writes) {
  if (!moments.data) return affine_of(norm, c);
  const Sums sums = moments.total(c);
  const double mean = sums.first * share, spread = sums.second * share - mean * mean;
  const float variance = spread < 0 ? 0 : spread;
  if (writes) norm.stats[c] = mean, norm.stats[norm.channels + c] = variance;
  return affine_of(norm, c, mean, variance);
}

// A warp for each channel.
LIT_SHIFT_KERNEL affine_kernel(const Norm norm, const PartialSums moments, double share, Affine* table) {
  take_turn();
  const int c = thread_index() / kWarp;
  if (c >= norm.channels) return;
  const Affine affine = measured(norm, moments, share, c, threadIdx.x % kWarp == 0);
  if (threadIdx.x % kWarp == 0) table[c] = affine;
}

template <class T>
LIT_SHIFT_SWEEP activate_kernel(const Sweep<T> sweep, const Normed<T> layer, const PartialSums moments,
                                double share, const Planes<T> addend, const Planes<T> out) {
  take_turn();
  const int c = sweep.channel();
  if (threadIdx.x < kWarp) {
    const Affine own = measured(layer.norm, moments, share, c, sweep.part() == 0 && threadIdx.x == 0);
    if (threadIdx.x == 0) shared<Affine>() = own;
  }
  __syncthreads();
  const Affine affine = shared<Affine>();
  for (const Place place : sweep) {
    const Chunk x = layer.x.load(place, c), other = addend.data ? addend.load(place, c) : Chunk{};
    const float factor = layer.keep ? layer.keep[place.sample] : 1;
    Values<T> y(x), added(other);
    LIT_SHIFT_EACH_PIXEL(j) y[j] = factor * affine(y[j]) + added[j];
    out.store(place, c, y.rectified());
  }
}

}  // namespace

Scratch<Affine> affine_table(const Norm& norm, PartialSums moments, Index count) {
  Scratch<Affine> table(norm.channels);
  launch<kEarly>(affine_kernel, ceil_div(norm.channels, kWarps), 0, norm, moments, 1.0 / count, table.at());
  return table;
}

template <class T>
void activate(const Normed<T>& layer, PartialSums moments, const Planes<T>& addend, const Planes<T>& out) {
  const Sweep<T> sweep(layer.batch, layer.norm.channels, out.pixels);
  launch<kEarly>(activate_kernel<T>, sweep.blocks(), sizeof(Affine), sweep, layer, moments,
         1.0 / (layer.batch * out.pixels), addend, out);
}

#define INSTANTIATE(T) template void activate(const Normed<T>&, PartialSums, const Planes<T>&, const Planes<T>&);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)

}  // namespace lit_shift::cuda
