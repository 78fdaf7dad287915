// What the stem and the blocks work on. T is the activations' type.
#pragma once

#include "shift_shapes.h"

namespace lit_shift {

// `stats` is [2, channels], the mean and the biased variance. With `use_batch_stats` the forward pass
// writes the batch's there; otherwise it holds the running ones.
struct BatchNorm {
  Index channels;
  const float *gamma, *beta;
  float* stats;
  bool use_batch_stats;
  double eps;
};

// A convolution with `depth` inputs to each output, and the batch-norm after it.
//
// The last three fields point into the operand `saved`, which only the stem and a block's first layer
// have. Under batch statistics the CPU saves the input's mean, [groups, depth], and below it the
// product of the weight and the input's covariance, [channels, depth]. A GPU saves the convolution's
// output, as NCHW.
template <class T>
struct ConvBnOf {
  Index groups, depth;
  const float* weight;
  BatchNorm norm;
  float *input_mean = nullptr, *weighted_covariance = nullptr;
  T* conv_out = nullptr;
};

struct ConvBnGrads {
  float *weight, *gamma, *beta;
};

// Batch-norm's backward pass for one channel, as an affine map of its output's gradient dy and its
// input z:  dz = dy_scale * dy + z_scale * (z - mean) + offset.  Over N values, with s = 1 / std,
//   dy_scale = gamma * s,  z_scale = -dy_scale * s * dgamma / N,  offset = -dy_scale * dbeta / N.
// The last two come from the batch's statistics, so they are zero under running ones.
struct alignas(16) BnGradCoefficients {
  float dy_scale, z_scale, mean, offset;
};

// A block's operands and results:
//   z = conv2(shift(relu(norm1(conv1(x)))))
//   out = x + s * norm2(z),  or  cat(pool(x), s * norm2(z));  then a ReLU, if the shape has one
// s is branch_scale[n], stochastic depth's factor for sample n, or 1 if that is null. In a chain, each
// block's x is the previous one's out, and all have the same groups.
template <class T>
struct BlockOf {
  BlockShape shape;
  const T* x;
  const float* branch_scale;
  ConvBnOf<T> layer1, layer2;
  T *z, *out;
  T* saved_mid = nullptr;  // the rest of `saved`, where the CPU may keep the shifted map of a wide block
};

// What the backward pass writes. dy is room for the gradient of the sum or the concatenation, shaped as `out`.
// It may share its memory with the next block's dx, and where the input is added, with this block's dx too.
template <class T>
struct BlockGradsOf {
  T *dy, *dx;
  ConvBnGrads layer1, layer2;
};

}  // namespace lit_shift
