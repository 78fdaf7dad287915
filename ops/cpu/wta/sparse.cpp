// out[b][a] = x[b] . weight[active[b][a]] + bias[active[b][a]], its gradients, and optimizers on it.
//
// The weight is far larger than the cache and the batch is not. So pairs are grouped by class, and
// each chosen row crosses the memory bus once. One thread owns a row, which fixes the order of sums.
#include "by_class.h"
#include "kernels.h"

namespace lit_shift::cpu {

void sparse_linear(const Pairs& s, const float* x, const float* weight, const float* bias,
                   float* out) {
  const auto dots = micro().wta.dots;
  const auto of_samples = [&](Index first, Index last, Index threads) {
    const Pairs own{last - first, s.count, s.classes, s.width, s.active + first * s.count};
    by_class(own, x + first * s.width, nullptr, 0, [&](const Group& g, float* sums) {
      dots(weight + g.label * s.width, weight + g.next * s.width, g.samples.rows, g.samples.count,
           s.width, sums);
      for (Index i = 0; i < g.samples.count; ++i)
        out[(first + g.pairs[i].sample) * s.count + g.pairs[i].place] =
            sums[i] + (bias ? bias[g.label] : 0);
    }, threads);
  };
  // Where each thread would still use a row several times, it is cheaper to share out the samples:
  // a share fits the cache better, and all of the sorting is done in parallel.
  constexpr Index kReuse = 4;
  if (s.size() < kReuse * s.classes * thread_count()) return of_samples(0, s.batch, thread_count());
  parallel(s.batch, [&](Index, Index begin, Index end) { of_samples(begin, end, 1); });
}

void sparse_input_grad(const Pairs& s, const float* grad, const float* weight, float* dx) {
  parallel(s.batch, [&](Index, Index begin, Index end) {
    std::vector<const float*> rows(s.count);
    for (Index b = begin; b < end; ++b) {
      for (Index a = 0; a < s.count; ++a) rows[a] = weight + s.active[b * s.count + a] * s.width;
      micro().wta.gather_blend({rows.data(), grad + b * s.count, s.count, s.width}, dx + b * s.width);
    }
  });
}

void sparse_weight_grad(const Pairs& s, const float* grad, const float* x, float* dw) {
  prefer_huge_pages(dw, s.classes * s.width);
  std::vector<char> written(s.classes);
  by_class(s, x, grad, 0, [&](const Group& g, float*) {
    micro().wta.blend(g.samples, dw + g.label * s.width);
    written[g.label] = true;
  });
  parallel(s.classes, [&](Index, Index begin, Index end) {
    for (Index n = begin; n < end; ++n)
      if (!written[n]) std::fill_n(dw + n * s.width, s.width, 0.0f);
  });
}

void sparse_weight_norms(const Pairs& s, const float* grad, const float* x, float* norms) {
  std::fill_n(norms, s.classes, 0.0f);
  by_class(s, x, grad, s.width, [&](const Group& g, float* row) {
    micro().wta.blend(g.samples, row);
    norms[g.label] = micro().spread(row, s.width, 0);
  });
}

void sparse_sgd(const Pairs& s, const float* grad, const float* x, Descent rule, float* weight,
                float* momentum, bool* dirty) {
  by_class(s, x, grad, 0, [&](const Group& g, float*) {
    const Index at = g.label * s.width;
    micro().wta.descend(g.samples, rule, weight + at, momentum ? momentum + at : nullptr,
                        (g.next - g.label) * s.width);
    dirty[g.label] = true;
  });
}

void sparse_adamw(const Pairs& s, const float* grad, const float* x, Adam rule, float* weight,
                  float* exp_avg, float* exp_avg_sq, bool* dirty) {
  // Most rows were last updated a few steps ago, and share their factors.
  constexpr int kRecent = 64;
  const float step = *rule.step;
  AdamRow recent[kRecent];
  for (int gap = 0; gap < kRecent; ++gap) recent[gap] = rule.row(step - gap);
  by_class(s, x, grad, 0, [&](const Group& g, float*) {
    const Index at = g.label * s.width;
    const float last = rule.last_steps[g.label], gap = step - last;
    micro().wta.adamw(g.samples, 0 <= gap && gap < kRecent ? recent[int(gap)] : rule.row(last),
                      weight + at, exp_avg + at, exp_avg_sq + at, (g.next - g.label) * s.width);
    rule.last_steps[g.label] = step, dirty[g.label] = true;
  });
}

}  // namespace lit_shift::cpu
