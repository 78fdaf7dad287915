// The logits that a top-k needs, at a quarter of sparse_linear's memory traffic.
//
// Rows in 8 bits give each logit to within sum|x| * step / 2, apart from a term that all share. Only
// the classes whose upper bound reaches the k-th highest lower bound are then computed in full, so
// the result is that of computing them all.
#include <limits>

#include "../micro/micro.h"
#include "../runtime.h"
#include "kernels.h"

namespace lit_shift::cpu {

void screened_linear(const Pairs& s, const float* x, const float* weight, const float* bias,
                     ByteRows rows, Index k, float* out) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  // Half a step, and a margin for the rounding of the sums.
  constexpr float kError = 0.51f;
  std::vector<float> reach(s.batch), lower(s.size());
  for (Index b = 0; b < s.batch; ++b)
    for (Index i = 0; i < s.width; ++i) reach[b] += kError * std::abs(x[b * s.width + i]);

  // `out` takes the upper bounds. What is not finite bounds nothing.
  parallel(s.size(), [&](Index, Index begin, Index end) {
    for (Index b = begin / s.count; b * s.count < end; ++b) {
      const Index first = std::max(begin, b * s.count), last = std::min(end, (b + 1) * s.count);
      micro().wta.byte_dots(x + b * s.width, rows.bytes, s.active + first, last - first, s.width, out + first);
      for (Index p = first; p < last; ++p) {
        const float step = rows.steps[s.active[p]], logit = out[p] * step + (bias ? bias[s.active[p]] : 0);
        const bool bounded = std::isfinite(logit + reach[b] * step);
        lower[p] = bounded ? logit - reach[b] * step : -kInfinity;
        out[p] = bounded ? logit + reach[b] * step : kInfinity;
      }
    }
  });

  parallel(s.batch, [&](Index, Index begin, Index end) {
    std::vector<Index> places;
    std::vector<const float*> kept;
    for (Index b = begin; b < end; ++b) {
      const auto own = lower.begin() + b * s.count;
      std::partial_sort(own, own + k, own + s.count, std::greater());
      const float bound = own[k - 1];
      places.clear(), kept.clear();
      for (Index p = b * s.count; p < (b + 1) * s.count; ++p) {
        if (out[p] >= bound) places.push_back(p), kept.push_back(weight + s.active[p] * s.width);
        out[p] = -kInfinity;
      }
      const float* sample = x + b * s.width;
      micro().wta.dots(sample, sample, kept.data(), kept.size(), s.width, &*own);
      for (std::size_t i = 0; i < places.size(); ++i)
        out[places[i]] = own[i] + (bias ? bias[s.active[places[i]]] : 0);
    }
  });
}

}  // namespace lit_shift::cpu
