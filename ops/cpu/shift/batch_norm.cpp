// batch_norm.h has the formulas. These work on the weights alone, a group to a task.
#include "batch_norm.h"

#include <numeric>

namespace lit_shift::cpu {
namespace {

// out[rows, width] = left x right[depth, width]; `left` is read with the given steps.
void matmul(const float* left, Index row_stride, Index depth_stride, const float* right, Index rows,
            Index depth, Index width, float* out) {
  InputRows sources;
  OutputRows targets;
  sources.fill(1, depth, [&](Index, Index k) { return right + k * width; });
  targets.fill(1, rows, [&](Index, Index r) { return out + r * width; });
  micro().gemm({.weight = left, .row_stride = row_stride, .depth_stride = depth_stride, .rows = rows,
                .depth = depth, .pixels = width, .src = sources[0], .dst = targets[0]});
}

template <class A, class B>
double dot(const A* a, const B* b, Index n) {
  double totals[8] = {};  // which hide the adder's latency
  Index i = 0;
  for (; i + 8 <= n; i += 8)
    for (int j = 0; j < 8; ++j) totals[j] += double(a[i + j]) * b[i + j];
  for (; i < n; ++i) totals[0] += double(a[i]) * b[i];
  return std::accumulate(totals, totals + 8, 0.0);
}

template <class Body>
void for_groups(const ConvBn& layer, Body body) {
  const Index rows = layer.norm.channels / layer.groups;
  parallel_each(layer.groups, [&](Index group) { body(group, group * rows, rows); });
}

}  // namespace

std::vector<BnGradCoefficients> bn_grads(const BatchNorm& norm, const std::vector<double>& sums, Index count,
                                         ConvBnGrads grads) {
  std::vector<BnGradCoefficients> coefficients;
  for (Index c = 0; c < norm.channels; ++c) {
    const ChannelAffine channel(norm, c);
    const double dbeta = sums[c], dgamma = sums[norm.channels + c] * channel.inverse_std;
    const double stats_scale = norm.use_batch_stats ? -channel.scale / count : 0;
    grads.gamma[c] = dgamma;
    grads.beta[c] = dbeta;
    coefficients.push_back({.dy_scale = float(channel.scale),
                            .z_scale = float(stats_scale * dgamma * channel.inverse_std),
                            .mean = norm.stats[c],
                            .offset = float(stats_scale * dbeta)});
  }
  return coefficients;
}

void compute_batch_stats(const ConvBn& layer, const MomentSums& moments) {
  const Index depth = layer.depth;
  const double inverse_count = 1.0 / moments.count;
  for_groups(layer, [&](Index group, Index first, Index rows) {
    const double* sums = moments.sums.data() + group * depth;
    const double* products = moments.products.data() + group * depth * depth;
    const Workspace<float> covariance(depth * depth);
    for (Index i = 0; i < depth; ++i) {
      layer.input_mean[group * depth + i] = sums[i] * inverse_count;
      for (Index j = 0; j <= i; ++j)
        *covariance.at(i * depth + j) = *covariance.at(j * depth + i) =
            (products[i * depth + j] - sums[i] * sums[j] * inverse_count) * inverse_count;
    }
    matmul(layer.weight + first * depth, depth, 1, covariance.at(), rows, depth, depth,
           layer.weighted_covariance + first * depth);
    for (Index c = first; c < first + rows; ++c) {
      const float* w = layer.weight + c * depth;
      set_stats(layer.norm, c, dot(w, sums, depth) * inverse_count,
                dot(w, layer.weighted_covariance + c * depth, depth));
    }
  });
}

FoldedConvBn::FoldedConvBn(const ConvBn& layer)
    : weight(layer.norm.channels * layer.depth), bias(layer.norm.channels) {
  for (Index c = 0; c < layer.norm.channels; ++c) {
    const ChannelAffine norm(layer.norm, c);
    const float scale = norm.scale;
    *bias.at(c) = norm.shift;
    for (Index i = c * layer.depth; i < (c + 1) * layer.depth; ++i)
      *weight.at(i) = layer.weight[i] * scale;
  }
}

void conv_bn_grads(const ConvBn& layer, const std::vector<double>& dw,
                   const std::vector<double>& db, ConvBnGrads grads) {
  const Index depth = layer.depth;
  for_groups(layer, [&](Index group, Index first, Index rows) {
    for (Index c = first; c < first + rows; ++c) {
      const ChannelAffine norm(layer.norm, c);
      const Index at = c * depth;
      const double dgamma =
          (dot(&dw[at], layer.weight + at, depth) - db[c] * norm.mean) * norm.inverse_std;
      grads.gamma[c] = dgamma;
      grads.beta[c] = db[c];
      for (Index k = 0; k < depth; ++k) {
        double value = dw[at + k];
        if (layer.norm.use_batch_stats)
          value -= db[c] * layer.input_mean[group * depth + k] +
                   dgamma * norm.inverse_std * layer.weighted_covariance[at + k];
        grads.weight[at + k] = value * norm.scale;
      }
    }
  });
}

BatchStatsConv::BatchStatsConv(const ConvBn& layer, ConvBnGrads grads, Index count)
    : weight(layer.groups * layer.depth * layer.depth), bias(layer.groups * layer.depth) {
  const Index depth = layer.depth;
  for_groups(layer, [&](Index group, Index first, Index rows) {
    const float* w = layer.weight + first * depth;
    const Workspace<float> scaled_weight(rows * depth);
    std::vector<double> offset(depth);
    for (Index r = 0; r < rows; ++r) {
      const ChannelAffine norm(layer.norm, first + r);
      const double stats_scale = -norm.scale / count;
      const double z_scale = stats_scale * grads.gamma[first + r] * norm.inverse_std;
      const double constant = stats_scale * grads.beta[first + r] - z_scale * norm.mean;
      for (Index k = 0; k < depth; ++k) {
        *scaled_weight.at(r * depth + k) = z_scale * w[r * depth + k];
        offset[k] += constant * w[r * depth + k];
      }
    }
    matmul(w, 1, depth, scaled_weight.at(), depth, rows, depth, weight.at(group * depth * depth));
    std::copy(offset.begin(), offset.end(), bias.at(group * depth));
  });
}

}  // namespace lit_shift::cpu
