// The k highest of sparse_linear's logits, on its layouts, at a quarter of its memory traffic.
//
// An int8 copy of the weight gives each logit to within sum|x| * scale / 2, apart from a term that all share.
// Only the classes whose upper bound reaches the k-th highest lower bound are then computed in full, so the
// result is that of computing them all. Threads share the pairs in the first pass, since the batch is small.
#include <limits>
#include <tuple>

#include "../micro/micro.h"
#include "../runtime.h"
#include "kernels.h"

namespace lit_shift::cpu {

void screened_topk(const ActivePairs& s, const float* x, const float* weight, const float* bias,
                   Int8Rows rows, Index k, float* values, Index* classes) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  // Half a scale, and a margin for the rounding of the sums.
  constexpr float kError = 0.51f;
  std::vector<float> margin(s.batch), lower(s.size()), upper(s.size());
  for (Index b = 0; b < s.batch; ++b)
    for (Index i = 0; i < s.width; ++i) margin[b] += kError * std::abs(x[b * s.width + i]);

  // What is not finite bounds nothing.
  parallel(s.size(), [&](Index, Index begin, Index end) {
    for (Index b = begin / s.num_active; b * s.num_active < end; ++b) {
      const Index first = std::max(begin, b * s.num_active), last = std::min(end, (b + 1) * s.num_active);
      for (Index p = first; p < last; ++p) __builtin_prefetch(rows.scales + s.active[p], 0, 2);
      micro().wta.int8_dots(x + b * s.width, rows.quantized, s.active + first, last - first, s.width,
                            &upper[first]);
      for (Index p = first; p < last; ++p) {
        const float scale = rows.scales[s.active[p]],
                    logit = upper[p] * scale + (bias ? bias[s.active[p]] : 0);
        const bool bounded = std::isfinite(logit + margin[b] * scale);
        lower[p] = bounded ? logit - margin[b] * scale : -kInfinity;
        upper[p] = bounded ? logit + margin[b] * scale : kInfinity;
      }
    }
  });

  parallel(s.batch, [&](Index, Index begin, Index end) {
    std::vector<const float*> kept;
    std::vector<std::pair<float, Index>> best;
    for (Index b = begin; b < end; ++b) {
      const auto own = lower.begin() + b * s.num_active;
      std::partial_sort(own, own + k, own + s.num_active, std::greater());
      kept.clear(), best.clear();
      for (Index p = b * s.num_active; p < (b + 1) * s.num_active; ++p)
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
