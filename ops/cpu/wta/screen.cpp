// The highest logits among the active classes, at a quarter of sparse_linear's memory traffic.
//
// Rows in 8 bits give each logit to within sum|x| * step / 2, apart from a term that all share. Only
// the classes whose upper bound reaches the k-th highest lower bound are then computed in full, so
// the result is that of computing them all.
#include <limits>
#include <tuple>

#include "../micro/micro.h"
#include "../runtime.h"
#include "kernels.h"

namespace lit_shift::cpu {

void screened_topk(const Pairs& s, const float* x, const float* weight, const float* bias,
                   ByteRows rows, Index k, float* values, Index* classes) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  // Half a step, and a margin for the rounding of the sums.
  constexpr float kError = 0.51f;
  std::vector<float> reach(s.batch), lower(s.size()), upper(s.size());
  for (Index b = 0; b < s.batch; ++b)
    for (Index i = 0; i < s.width; ++i) reach[b] += kError * std::abs(x[b * s.width + i]);

  // What is not finite bounds nothing.
  parallel(s.size(), [&](Index, Index begin, Index end) {
    for (Index b = begin / s.count; b * s.count < end; ++b) {
      const Index first = std::max(begin, b * s.count), last = std::min(end, (b + 1) * s.count);
      for (Index p = first; p < last; ++p) __builtin_prefetch(rows.steps + s.active[p], 0, 2);
      micro().wta.byte_dots(x + b * s.width, rows.bytes, s.active + first, last - first, s.width,
                            &upper[first]);
      for (Index p = first; p < last; ++p) {
        const float step = rows.steps[s.active[p]],
                    logit = upper[p] * step + (bias ? bias[s.active[p]] : 0);
        const bool bounded = std::isfinite(logit + reach[b] * step);
        lower[p] = bounded ? logit - reach[b] * step : -kInfinity;
        upper[p] = bounded ? logit + reach[b] * step : kInfinity;
      }
    }
  });

  parallel(s.batch, [&](Index, Index begin, Index end) {
    std::vector<const float*> kept;
    std::vector<std::pair<float, Index>> best;
    for (Index b = begin; b < end; ++b) {
      const auto own = lower.begin() + b * s.count;
      std::partial_sort(own, own + k, own + s.count, std::greater());
      kept.clear(), best.clear();
      for (Index p = b * s.count; p < (b + 1) * s.count; ++p)
        if (upper[p] >= own[k - 1])
          best.push_back({0, s.active[p]}), kept.push_back(weight + s.active[p] * s.width);
      const float* sample = x + b * s.width;
      micro().wta.dots(sample, sample, kept.data(), kept.size(), s.width, &*own);
      for (std::size_t i = 0; i < best.size(); ++i)
        best[i].first = own[i] + (bias ? bias[best[i].second] : 0);
      std::partial_sort(best.begin(), best.begin() + k, best.end(), [](const auto& a, const auto& b) {
        return a.first > b.first || (std::isnan(a.first) && !std::isnan(b.first));
      });
      for (Index i = 0; i < k; ++i) std::tie(values[b * k + i], classes[b * k + i]) = best[i];
    }
  });
}

}  // namespace lit_shift::cpu
