// Batch-norm folded into the convolution before it, in training too.
//
// With input mean m and covariance C, output channel w has mean w.m and variance w'Cw. So the
// statistics are known before the convolution runs, and the kernels see only a weight and a bias.
// Their gradients are carried back to the real parameters, and to the input, by the chain rule.
#pragma once

#include <cmath>

#include "kernels.h"
#include "moments.h"

namespace lit_shift::cpu {

// One channel of a batch-norm, as scale*x + shift.
struct Scaling {
  double mean, inverse_std, scale, shift;

  Scaling(const Norm& norm, Index c)
      : mean(norm.stats[c]),
        inverse_std(1 / std::sqrt(norm.stats[norm.channels + c] + norm.eps)),
        scale(norm.gamma[c] * inverse_std),
        shift(norm.beta[c] - mean * scale) {}
};

inline void set_stats(const Norm& norm, Index c, double mean, double variance) {
  norm.stats[c] = mean;
  norm.stats[norm.channels + c] = variance < 0 ? 0 : variance;
}

// Writes the layer's statistics, mean and weighted covariance from the moments of its input.
void measure(const ConvNorm&, const MomentSums&);

struct Folded {
  Scratch<float> weight, bias;

  explicit Folded(const ConvNorm&);
};

// From the gradients of the folded weight and bias to those of the layer's own parameters.
void unfold_grads(const ConvNorm&, const std::vector<double>& dw, const std::vector<double>& db,
                  LayerGrads);

// Measured statistics depend on the input: each pixel's gradient gains weight*x + bias, a grouped
// convolution of its own.
struct StatisticsGrad {
  Scratch<float> weight, bias;

  StatisticsGrad(const ConvNorm&, LayerGrads, Index count);
};

}  // namespace lit_shift::cpu
