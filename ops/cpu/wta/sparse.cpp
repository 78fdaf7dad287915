// out[b][a] = x[b] . weight[active[b][a]] + bias[active[b][a]], its gradients, and optimizers on it:
//   dx[b] = sum over a of grad[b][a] * weight[active[b][a]]
//   dw[n] = sum of grad[b][a] * x[b] over the pairs with active[b][a] == n
//
// Layout. All is row-major: x is [batch, width], the weight [classes, width], and the rest [batch, num_active].
//
// Tiling. The weight is far larger than the cache and the batch is not. So pairs are grouped by class, and
// each active row crosses the memory bus once. One thread owns a row, which fixes the order of sums. The
// optimizers use a row of dw while it is in registers, and never store it.
#include "by_class.h"
#include "kernels.h"

namespace lit_shift::cpu {

void sparse_linear(const ActivePairs& s, const float* x, const float* weight, const float* bias,
                   float* out) {
  const auto dots = micro().wta.dots;
  const auto of_samples = [&](Index first, Index last, Index threads) {
    const ActivePairs own{last - first, s.num_active, s.classes, s.width, s.active + first * s.num_active};
    for_each_class(own, x + first * s.width, nullptr, 0, [&](const ClassPairs& g, float* sums) {
      dots(weight + g.label * s.width, weight + g.next * s.width, g.samples.rows, g.samples.count,
           s.width, sums);
      for (Index i = 0; i < g.samples.count; ++i)
        out[(first + g.pairs[i].sample) * s.num_active + g.pairs[i].place] =
            sums[i] + (bias ? bias[g.label] : 0);
    }, threads);
  };
  // Where each thread would still use a row several times, it is cheaper to share out the samples:
  // a share fits the cache better, and all of the sorting is done in parallel.
  constexpr Index kReuse = 4;
  if (s.size() < kReuse * s.classes * thread_count()) return of_samples(0, s.batch, thread_count());
  parallel(s.batch, [&](Index, Index begin, Index end) { of_samples(begin, end, 1); });
}

void sparse_input_grad(const ActivePairs& s, const float* grad, const float* weight, float* dx) {
  parallel(s.batch, [&](Index, Index begin, Index end) {
    std::vector<const float*> rows(s.num_active);
    for (Index b = begin; b < end; ++b) {
      for (Index a = 0; a < s.num_active; ++a) rows[a] = weight + s.active[b * s.num_active + a] * s.width;
      micro().wta.gather_weighted_sum({rows.data(), grad + b * s.num_active, s.num_active, s.width}, dx + b * s.width);
    }
  });
}

void sparse_weight_grad(const ActivePairs& s, const float* grad, const float* x, float* dw) {
  prefer_huge_pages(dw, s.classes * s.width);
  std::vector<char> written(s.classes);
  for_each_class(s, x, grad, 0, [&](const ClassPairs& g, float*) {
    micro().wta.weighted_sum(g.samples, dw + g.label * s.width);
    written[g.label] = true;
  });
  parallel(s.classes, [&](Index, Index begin, Index end) {
    for (Index n = begin; n < end; ++n)
      if (!written[n]) std::fill_n(dw + n * s.width, s.width, 0.0f);
  });
}

void sparse_weight_norms(const ActivePairs& s, const float* grad, const float* x, float* norms) {
  std::fill_n(norms, s.classes, 0.0f);
  for_each_class(s, x, grad, s.width, [&](const ClassPairs& g, float* row) {
    micro().wta.weighted_sum(g.samples, row);
    norms[g.label] = micro().squared_deviations(row, s.width, 0);
  });
}

void sparse_sgd(const ActivePairs& s, const float* grad, const float* x, SgdOptions options, float* weight,
                float* momentum_buffer, bool* dirty) {
  for_each_class(s, x, grad, 0, [&](const ClassPairs& g, float*) {
    const Index at = g.label * s.width;
    micro().wta.sgd_step(g.samples, options, options.drift(g.label), weight + at,
                         momentum_buffer ? momentum_buffer + at : nullptr, (g.next - g.label) * s.width);
    options.last_steps[g.label] = *options.step, dirty[g.label] = true;
  });
}

void sparse_adamw(const ActivePairs& s, const float* grad, const float* x, AdamWOptions options, float* weight,
                  float* exp_avg, float* exp_avg_sq, bool* dirty) {
  // Most rows were last updated a few steps ago, and share their factors.
  constexpr int kRecent = 64;
  const float step = *options.step;
  AdamWRow recent[kRecent];
  for (int gap = 0; gap < kRecent; ++gap) recent[gap] = options.row(step - gap);
  for_each_class(s, x, grad, 0, [&](const ClassPairs& g, float*) {
    const Index at = g.label * s.width;
    const float last = options.last_steps[g.label], gap = step - last;
    micro().wta.adamw_step(g.samples, 0 <= gap && gap < kRecent ? recent[int(gap)] : options.row(last),
                           weight + at, exp_avg + at, exp_avg_sq + at, (g.next - g.label) * s.width);
    options.last_steps[g.label] = step, dirty[g.label] = true;
  });
}

}  // namespace lit_shift::cpu
