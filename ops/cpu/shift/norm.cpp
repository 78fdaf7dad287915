#include "norm.h"

namespace lit_shift::cpu {
namespace {

// out[rows, width] = left x right[depth, width]; `left` is read with the given steps.
void matmul(const float* left, Index row_step, Index depth_step, const float* right, Index rows,
            Index depth, Index width, float* out) {
  Sources sources;
  Targets targets;
  sources.fill(1, depth, [&](Index, Index k) { return right + k * width; });
  targets.fill(1, rows, [&](Index, Index r) { return out + r * width; });
  micro().multiply({left, row_step, depth_step, rows, depth, width, sources[0], targets[0]});
}

template <class A, class B>
double dot(const A* a, const B* b, Index n) {
  double total = 0;
  for (Index i = 0; i < n; ++i) total += double(a[i]) * b[i];
  return total;
}

template <class Body>
void for_groups(const ConvNorm& layer, Body body) {
  const Index rows = layer.norm.channels / layer.groups;
  parallel(layer.groups, [&](Index, Index begin, Index end) {
    for (Index group = begin; group < end; ++group) body(group, group * rows, rows);
  });
}

}  // namespace

void measure(const ConvNorm& layer, const MomentSums& moments) {
  const Index depth = layer.depth;
  const double share = 1.0 / moments.count;
  for_groups(layer, [&](Index group, Index first, Index rows) {
    const double* sums = moments.sums.data() + group * depth;
    const double* products = moments.products.data() + group * depth * depth;
    const Scratch<float> covariance(depth * depth);
    for (Index i = 0; i < depth; ++i) {
      layer.mean[group * depth + i] = sums[i] * share;
      for (Index j = 0; j <= i; ++j)
        *covariance.at(i * depth + j) = *covariance.at(j * depth + i) =
            (products[i * depth + j] - sums[i] * sums[j] * share) * share;
    }
    matmul(layer.weight + first * depth, depth, 1, covariance.at(), rows, depth, depth,
           layer.weighted_covariance + first * depth);
    for (Index c = first; c < first + rows; ++c) {
      const float* w = layer.weight + c * depth;
      set_stats(layer.norm, c, dot(w, sums, depth) * share,
                dot(w, layer.weighted_covariance + c * depth, depth));
    }
  });
}

Folded::Folded(const ConvNorm& layer)
    : weight(layer.norm.channels * layer.depth), bias(layer.norm.channels) {
  for (Index c = 0; c < layer.norm.channels; ++c) {
    const Scaling norm(layer.norm, c);
    const float scale = norm.scale;
    *bias.at(c) = norm.shift;
    for (Index i = c * layer.depth; i < (c + 1) * layer.depth; ++i)
      *weight.at(i) = layer.weight[i] * scale;
  }
}

void unfold_grads(const ConvNorm& layer, const std::vector<double>& dw,
                  const std::vector<double>& db, LayerGrads grads) {
  const Index depth = layer.depth;
  for_groups(layer, [&](Index group, Index first, Index rows) {
    for (Index c = first; c < first + rows; ++c) {
      const Scaling norm(layer.norm, c);
      const Index at = c * depth;
      const double dgamma =
          (dot(&dw[at], layer.weight + at, depth) - db[c] * norm.mean) * norm.inverse_std;
      grads.gamma[c] = dgamma;
      grads.beta[c] = db[c];
      for (Index k = 0; k < depth; ++k) {
        double value = dw[at + k];
        if (layer.norm.measure)
          value -= db[c] * layer.mean[group * depth + k] +
                   dgamma * norm.inverse_std * layer.weighted_covariance[at + k];
        grads.weight[at + k] = value * norm.scale;
      }
    }
  });
}

StatisticsGrad::StatisticsGrad(const ConvNorm& layer, LayerGrads grads, Index count)
    : weight(layer.groups * layer.depth * layer.depth), bias(layer.groups * layer.depth) {
  const Index depth = layer.depth;
  for_groups(layer, [&](Index group, Index first, Index rows) {
    const float* w = layer.weight + first * depth;
    const Scratch<float> bent(rows * depth);
    std::vector<double> offset(depth);
    for (Index r = 0; r < rows; ++r) {
      const Scaling norm(layer.norm, first + r);
      const double pull = -norm.scale / count;
      const double bend = pull * grads.gamma[first + r] * norm.inverse_std;
      const double push = pull * grads.beta[first + r] - bend * norm.mean;
      for (Index k = 0; k < depth; ++k) {
        *bent.at(r * depth + k) = bend * w[r * depth + k];
        offset[k] += push * w[r * depth + k];
      }
    }
    matmul(w, 1, depth, bent.at(), depth, rows, depth, weight.at(group * depth * depth));
    std::copy(offset.begin(), offset.end(), bias.at(group * depth));
  });
}

}  // namespace lit_shift::cpu
