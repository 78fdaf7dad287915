// Batch-norm's backward pass, in two sweeps: the sums of dy and of dy*(x - mean), and then
// dx = slope*dy + bend*(x - mean) + offset.
//
// dy comes from an `Arrival`: `prepare` makes a channel's constants, and `load` gives a chunk.
#include "norm.h"
#include "sweep.cuh"

namespace lit_shift::cuda {
namespace {

// The gradient of `activate`. The first sweep takes it through the ReLU, and stores it in `gated`.
template <class T>
struct FromOutput {
  Planes<T> grad, out, gated;

  struct Channel {};
  LIT_SHIFT_DEVICE Channel prepare(const Normed<T>&, int, bool) const { return {}; }

  template <bool kFirstSweep>
  LIT_SHIFT_DEVICE Values<T> load(const Normed<T>& layer, Channel, const Place& place, int c, const Chunk&) const {
    Values<T> dy;
    if constexpr (kFirstSweep) {
      const Chunk grads = grad.load(place, c), outs = out.load(place, c);
      LIT_SHIFT_EACH_PIXEL(j) dy[j] = cuda::gated(Values<T>(grads)[j], Values<T>(outs)[j]);
      gated.store(place, c, dy.rounded());
    } else {
      dy = Values<T>(gated.load(place, c));
    }
    if (layer.keep) LIT_SHIFT_EACH_PIXEL(j) dy[j] *= layer.keep[place.sample];
    return dy;
  }
};

// The gradient of `Shifted`, back through the shift and the ReLU.
template <class T>
struct FromShift {
  Unshifted<T> grad;
  Affine* table;

  struct Channel {
    Reach reach;
    Affine affine;
  };

  LIT_SHIFT_DEVICE Channel prepare(const Normed<T>& layer, int c, bool writes) const {
    const Affine affine = affine_of(layer.norm, c);
    if (writes) table[c] = affine;
    return {grad.reaches[c], affine};
  }

  template <bool>
  LIT_SHIFT_DEVICE Values<T> load(const Normed<T>&, const Channel& channel, const Place& place, int,
                                  const Chunk& x) const {
    Values<T> dy = grad.load(place, channel.reach);
    LIT_SHIFT_EACH_PIXEL(j) dy[j] = gated(dy[j], channel.affine(Values<T>(x)[j]));
    return dy;
  }
};

template <class T, class Arrival>
LIT_SHIFT_SWEEP grad_sums_kernel(const Sweep<T> sweep, const Normed<T> layer, const Arrival arrival,
                                 const PartialSums sums) {
  take_turn();
  const int c = sweep.channel();
  const auto channel = arrival.prepare(layer, c, sweep.part() == 0 && threadIdx.x == 0);
  const float mean = layer.norm.stats[c];
  float plain = 0, centred = 0;
  for (const Place place : sweep) {
    const Chunk x = layer.x.load(place, c);
    const Values<T> dy = arrival.template load<true>(layer, channel, place, c, x);
    LIT_SHIFT_EACH_PIXEL(j) plain += dy[j], centred += dy[j] * (Values<T>(x)[j] - mean);
  }
  auto& warps = shared<float2[kWarps]>();
  plain = across_lanes(plain), centred = across_lanes(centred);
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = {plain, centred};
  __syncthreads();
  if (threadIdx.x) return;
  Sums total = {};
  LIT_SHIFT_UNROLL for (const float2 warp : warps) total.first += warp.x, total.second += warp.y;
  sums.at(c, sweep.part()) = total;
}

struct __align__(16) Backward {
  float slope, bend, mean, offset;
};

// `share` is one over the number of values.
template <class T, class Arrival>
LIT_SHIFT_SWEEP norm_grad_kernel(const Sweep<T> sweep, const Normed<T> layer, const Arrival arrival,
                                 const PartialSums sums, float share, const LayerGrads grads,
                                 const Planes<T> dx) {
  take_turn();
  const int c = sweep.channel();
  const auto channel = arrival.prepare(layer, c, false);
  if (threadIdx.x < kWarp) {
    const Norm& norm = layer.norm;
    const float inverse = inverse_deviation(norm, norm.stats[norm.channels + c]);
    const float slope = norm.gamma[c] * inverse, mean = norm.stats[c];
    const Sums total = sums.total(c);
    const float beta = total.first, gamma = total.second * inverse;
    if (threadIdx.x == 0) {
      if (sweep.part() == 0) grads.beta[c] = beta, grads.gamma[c] = gamma;
      shared<Backward>() = {slope, norm.measure ? -slope * share * gamma * inverse : 0, mean,
                            norm.measure ? -slope * share * beta : 0};
    }
  }
  __syncthreads();
  const Backward b = shared<Backward>();
  for (const Place place : sweep) {
    const Chunk x = layer.x.load(place, c);
    Values<T> d = arrival.template load<false>(layer, channel, place, c, x);
    LIT_SHIFT_EACH_PIXEL(j) d[j] = b.slope * d[j] + (b.bend * (Values<T>(x)[j] - b.mean) + b.offset);
    dx.store(place, c, d.rounded());
  }
}

template <class T, class Arrival>
void norm_grad(const Normed<T>& layer, const Arrival& arrival, LayerGrads grads, const Planes<T>& dx) {
  const Sweep<T> sweep(layer.batch, layer.norm.channels, dx.pixels);
  const SumsWorkspace workspace(sweep.channels, sweep.parts);
  launch<kEarly>(grad_sums_kernel<T, Arrival>, sweep.blocks(), sizeof(float2[kWarps]), sweep, layer, arrival,
         workspace.sums);
  launch<kEarly>(norm_grad_kernel<T, Arrival>, sweep.blocks(), sizeof(Backward), sweep, layer, arrival,
         workspace.sums, 1.0 / (layer.batch * dx.pixels), grads, dx);
}

}  // namespace

template <class T>
void activate_grad(const Normed<T>& layer, const Planes<T>& grad, const Planes<T>& out,
                   const Planes<T>& gated, LayerGrads grads, const Planes<T>& dx) {
  norm_grad(layer, FromOutput<T>{grad, out, gated}, grads, dx);
}

template <class T>
Scratch<Affine> shifted_grad(const Normed<T>& layer, const Unshifted<T>& grad, LayerGrads grads,
                             const Planes<T>& dx) {
  Scratch<Affine> table(layer.norm.channels);
  norm_grad(layer, FromShift<T>{grad, table.at()}, grads, dx);
  return table;
}

#define INSTANTIATE(T)                                                                                \
  template void activate_grad(const Normed<T>&, const Planes<T>&, const Planes<T>&, const Planes<T>&, \
                              LayerGrads, const Planes<T>&);                                          \
  template Scratch<Affine> shifted_grad(const Normed<T>&, const Unshifted<T>&, LayerGrads, const Planes<T>&);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)

}  // namespace lit_shift::cuda
