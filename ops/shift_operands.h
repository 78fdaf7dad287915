// What the stem and the blocks work on. T is the activations' type.
#pragma once

#include "shift_shapes.h"

namespace lit_shift {

// Batch-norm. `stats` is [2, channels], the mean and the biased variance. With `measure` they are
// the batch's, which the forward pass writes; otherwise they are given.
struct Norm {
  Index channels;
  const float *gamma, *beta;
  float* stats;
  bool measure;
  double eps;
};

// A convolution with `depth` inputs to each output, and the batch-norm after it. For the backward
// pass of a first layer, the CPU saves the inputs' mean [groups, depth] and weight x covariance
// [out, depth] if the norm measures. A GPU saves the convolution's output, `map`.
template <class T>
struct ConvNormOf {
  Index groups, depth;
  const float* weight;
  Norm norm;
  float *mean = nullptr, *weighted_covariance = nullptr;
  T* map = nullptr;
};

struct LayerGrads {
  float *weight, *gamma, *beta;
};

// A block's operands and results. z is the second convolution's output, and keep[n], if not null,
// is stochastic depth's factor on sample n's branch. In a chain, each block's x is the previous
// one's out, and its dx the previous one's dy; all have the same groups.
template <class T>
struct BlockOf {
  BlockShape shape;
  const T* x;
  const float* keep;
  ConvNormOf<T> first, second;
  T *z, *out;
};

// dy is room for the gradient at the block's last ReLU. Where the input is added, dx may be dy.
template <class T>
struct BlockGradsOf {
  T *dy, *dx;
  LayerGrads first, second;
};

}  // namespace lit_shift
