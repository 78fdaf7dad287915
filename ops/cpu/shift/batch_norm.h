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
struct ChannelAffine {
  double mean, inverse_std, scale, shift;

  ChannelAffine(const BatchNorm& norm, Index c)
      : mean(norm.stats[c]),
        inverse_std(1 / std::sqrt(norm.stats[norm.channels + c] + norm.eps)),
        scale(norm.gamma[c] * inverse_std),
        shift(norm.beta[c] - mean * scale) {}
};

inline void set_stats(const BatchNorm& norm, Index c, double mean, double variance) {
  norm.stats[c] = mean;
  norm.stats[norm.channels + c] = variance < 0 ? 0 : variance;
}

// Writes gamma's and beta's gradients, and returns each channel's map from dy to dz. `sums` has each channel's
// sum of dy, and then each one's sum of dy * (z - mean), over `count` values.
std::vector<BnGradCoefficients> bn_grads(const BatchNorm&, const std::vector<double>& sums, Index count, ConvBnGrads);

// Writes the layer's statistics, mean and weighted covariance from the moments of its input.
void compute_batch_stats(const ConvBn&, const MomentSums&);

// weight = w * gamma / std;  bias = beta - mean * gamma / std
struct FoldedConvBn {
  Workspace<float> weight, bias;

  explicit FoldedConvBn(const ConvBn&);
};

// From the gradients of the folded weight and bias to those of the layer's own parameters:
//   dbeta = db;  dgamma = (dw . w - db * mean) / std;  dweight = (dw - db * m - dgamma * C w / std) * gamma / std
// The terms in m and C come from the batch's statistics, and are left out under running ones.
void conv_bn_grads(const ConvBn&, const std::vector<double>& dw, const std::vector<double>& db,
                   ConvBnGrads);

// A batch's statistics depend on the input, so each pixel's gradient gains weight x + bias, a grouped 1x1
// convolution of its own. With the factors of `BnGradCoefficients`, and `count` values to a channel:
//   weight = W' diag(z_scale) W;  bias = W' (offset - z_scale * mean)
struct BatchStatsConv {
  Workspace<float> weight, bias;

  BatchStatsConv(const ConvBn&, ConvBnGrads, Index count);
};

}  // namespace lit_shift::cpu
