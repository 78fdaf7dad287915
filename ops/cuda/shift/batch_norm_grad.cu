// Batch-norm's backward pass, on NCHW maps. The second pass needs the first one's sums over the batch:
//   1. dbeta = sum dy;  dgamma = sum dy * (x - mean) / std
//   2. dx = dy_scale * dy + z_scale * (x - mean) + offset;  see `BnGradCoefficients`
//
// dy comes from a `GradSource`, which takes it back through the ReLU, and the shift if there is one, as it
// loads: `prepare` makes a channel's constants, and `load` gives a chunk. The tiling is that of elementwise.cuh.
#include "batch_norm.h"
#include "elementwise.cuh"

namespace lit_shift::cuda {
namespace {

// The gradient of `bn_add`. The first pass takes it through any ReLU, and stores it in `before_relu`.
template <class T>
struct OutputGrad {
  Planes<T> grad, relu_out, before_relu;

  struct Channel {};
  LIT_SHIFT_DEVICE Channel prepare(const BnInput<T>&, int, bool) const { return {}; }

  template <bool kFirstPass>
  LIT_SHIFT_DEVICE FloatChunk<T> load(const BnInput<T>& layer, Channel, const ChunkPosition& pos, int c,
                                      const Chunk&) const {
    FloatChunk<T> dy;
    if (kFirstPass && relu_out.data) {
      const Chunk grads = grad.load(pos, c), outs = relu_out.load(pos, c);
      LIT_SHIFT_EACH_PIXEL(j) dy[j] = cuda::relu_backward(FloatChunk<T>(grads)[j], FloatChunk<T>(outs)[j]);
      before_relu.store(pos, c, dy.rounded());
    } else {
      dy = FloatChunk<T>(before_relu.load(pos, c));
    }
    if (layer.branch_scale) LIT_SHIFT_EACH_PIXEL(j) dy[j] *= layer.branch_scale[pos.sample];
    return dy;
  }
};

// The gradient of `ShiftedPlanes`, back through the shift and the ReLU.
template <class T>
struct ShiftedGrad {
  ShiftTranspose<T> grad;
  Affine* table;

  struct Channel {
    ChannelPlan plan;
    Affine affine;
  };

  LIT_SHIFT_DEVICE Channel prepare(const BnInput<T>& layer, int c, bool writes) const {
    const Affine affine = affine_of(layer.norm, c);
    if (writes) table[c] = affine;
    return {grad.plans[c], affine};
  }

  template <bool>
  LIT_SHIFT_DEVICE FloatChunk<T> load(const BnInput<T>&, const Channel& channel, const ChunkPosition& pos, int,
                                      const Chunk& x) const {
    FloatChunk<T> dy = grad.load(pos, channel.plan);
    LIT_SHIFT_EACH_PIXEL(j) dy[j] = relu_backward(dy[j], channel.affine(FloatChunk<T>(x)[j]));
    return dy;
  }
};

template <class T, class GradSource>
LIT_SHIFT_ELEMENTWISE bn_grad_sums_kernel(const ElementwiseLoop<T> loop, const BnInput<T> layer,
                                          const GradSource source,
                                          const PartialSums sums) {
  wait_then_start_next();
  const int c = loop.channel();
  const auto channel = source.prepare(layer, c, loop.part() == 0 && threadIdx.x == 0);
  const float mean = layer.norm.stats[c];
  float plain = 0, centred = 0;
  for (const ChunkPosition pos : loop) {
    const Chunk x = layer.x.load(pos, c);
    const FloatChunk<T> dy = source.template load<true>(layer, channel, pos, c, x);
    LIT_SHIFT_EACH_PIXEL(j) plain += dy[j], centred += dy[j] * (FloatChunk<T>(x)[j] - mean);
  }
  auto& warps = shared<float2[kWarps]>();
  plain = warp_reduce(plain), centred = warp_reduce(centred);
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = {plain, centred};
  __syncthreads();
  if (threadIdx.x) return;
  SumPair total = {};
  LIT_SHIFT_UNROLL for (const float2 warp : warps) total.first += warp.x, total.second += warp.y;
  sums.at(c, loop.part()) = total;
}

// `inverse_count` is one over the number of values.
template <class T, class GradSource>
LIT_SHIFT_ELEMENTWISE bn_grad_kernel(const ElementwiseLoop<T> loop, const BnInput<T> layer, const GradSource source,
                                     const PartialSums sums, float inverse_count, const ConvBnGrads grads,
                                     const Planes<T> dx) {
  wait_then_start_next();
  const int c = loop.channel();
  const auto channel = source.prepare(layer, c, false);
  if (threadIdx.x < kWarp) {
    const BatchNorm& norm = layer.norm;
    const float inverse = inverse_std(norm, norm.stats[norm.channels + c]);
    const float dy_scale = norm.gamma[c] * inverse, mean = norm.stats[c];
    const SumPair total = sums.total(c);
    const float dbeta = total.first, dgamma = total.second * inverse;
    if (threadIdx.x == 0) {
      if (loop.part() == 0) grads.beta[c] = dbeta, grads.gamma[c] = dgamma;
      shared<BnGradCoefficients>() = {
          .dy_scale = dy_scale,
          .z_scale = norm.use_batch_stats ? -dy_scale * inverse_count * dgamma * inverse : 0,
          .mean = mean,
          .offset = norm.use_batch_stats ? -dy_scale * inverse_count * dbeta : 0};
    }
  }
  __syncthreads();
  const BnGradCoefficients b = shared<BnGradCoefficients>();
  for (const ChunkPosition pos : loop) {
    const Chunk x = layer.x.load(pos, c);
    FloatChunk<T> d = source.template load<false>(layer, channel, pos, c, x);
    LIT_SHIFT_EACH_PIXEL(j) d[j] = b.dy_scale * d[j] + (b.z_scale * (FloatChunk<T>(x)[j] - b.mean) + b.offset);
    dx.store(pos, c, d.rounded());
  }
}

template <class T, class GradSource>
void bn_grad(const BnInput<T>& layer, const GradSource& source, ConvBnGrads grads, const Planes<T>& dx) {
  const ElementwiseLoop<T> loop(layer.batch, layer.norm.channels, dx.pixels);
  const SumsWorkspace workspace(loop.channels, loop.parts);
  launch<kEarly>(bn_grad_sums_kernel<T, GradSource>, loop.blocks(), sizeof(float2[kWarps]), loop, layer, source,
                 workspace.sums);
  launch<kEarly>(bn_grad_kernel<T, GradSource>, loop.blocks(), sizeof(BnGradCoefficients), loop, layer, source,
                 workspace.sums, 1.0 / (layer.batch * dx.pixels), grads, dx);
}

}  // namespace

template <class T>
void bn_add_grad(const BnInput<T>& layer, const Planes<T>& grad, const Planes<T>& relu_out,
                 const Planes<T>& before_relu, ConvBnGrads grads, const Planes<T>& dx) {
  bn_grad(layer, OutputGrad<T>{grad, relu_out, before_relu}, grads, dx);
}

template <class T>
Workspace<Affine> bn_relu_shift_grad(const BnInput<T>& layer, const ShiftTranspose<T>& grad, ConvBnGrads grads,
                                     const Planes<T>& dx) {
  Workspace<Affine> table(layer.norm.channels);
  bn_grad(layer, ShiftedGrad<T>{grad, table.at()}, grads, dx);
  return table;
}

#define INSTANTIATE(T)                                                                                    \
  template void bn_add_grad(const BnInput<T>&, const Planes<T>&, const Planes<T>&, const Planes<T>&,      \
                            ConvBnGrads, const Planes<T>&);                                               \
  template Workspace<Affine> bn_relu_shift_grad(const BnInput<T>&, const ShiftTranspose<T>&,              \
                                                ConvBnGrads, const Planes<T>&);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)
#undef INSTANTIATE

}  // namespace lit_shift::cuda
