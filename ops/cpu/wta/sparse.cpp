// out[b][a] = x[b] . weight[active[b][a]] + bias[active[b][a]], its gradients, and optimizers on it.
//
// The weight is far larger than the cache and the batch is not. So pairs are grouped by class, and
// each chosen row crosses the memory bus once. One thread owns a row, which fixes the order of sums.
#include <numeric>

#include "../micro/micro.h"
#include "../runtime.h"
#include "kernels.h"

namespace lit_shift::cpu {
namespace {

class ByClass {
 public:
  // One class, its pairs and their samples' rows; `next` is the class that the thread takes next.
  struct Group {
    Index label, next;
    const Index* pairs;
    Blend samples;
  };

  // With `grad`, pairs whose gradient is zero are left out, and the others carry it as a factor.
  ByClass(const Pairs& shape, const float* x, const float* grad) : width_(shape.width) {
    const Index* active = shape.active;
    for (Index p = 0; p < shape.size(); ++p)
      if (!grad || grad[p] != 0) pairs_.push_back(p);
    if (!std::is_sorted(active, active + shape.size())) sort(shape);
    for (std::size_t i = 0; i < pairs_.size(); ++i) {
      const Index p = pairs_[i];
      if (labels_.empty() || labels_.back() != active[p])
        labels_.push_back(active[p]), starts_.push_back(i);
      rows_.push_back(x + p / shape.count * width_);
      if (grad) factors_.push_back(grad[p]);
    }
    starts_.push_back(pairs_.size());
  }

  // Calls body(group, scratch) for every class, with `room` floats of scratch for each thread.
  template <class Body>
  void each(Index room, Body body) const {
    const Index groups = labels_.size(), workers = worker_count(groups);
    // A row from memory costs about as much as kRowCost pairs from the cache.
    constexpr Index kRowCost = 4;
    std::vector<Index> edges(workers + 1, groups);
    const Index total = starts_.back() + kRowCost * groups;
    for (Index g = 0, w = 0; g < groups; ++g)
      while (w < workers && (starts_[g] + kRowCost * g) * workers >= total * w) edges[w++] = g;
    parallel(workers, [&](Index worker, Index, Index) {
      Scratch<float> scratch(room);
      for (Index g = edges[worker], end = edges[worker + 1]; g < end; ++g) {
        const Index first = starts_[g], count = starts_[g + 1] - first;
        const float* factors = factors_.empty() ? nullptr : &factors_[first];
        body(Group{labels_[g], labels_[std::min(g + 1, end - 1)], &pairs_[first],
                   {&rows_[first], factors, count, width_}},
             scratch.at());
      }
    });
  }

 private:
  void sort(const Pairs& shape) {
    std::vector<Index> places(shape.classes + 1), sorted(pairs_.size());
    for (Index p : pairs_) ++places[shape.active[p] + 1];
    std::partial_sum(places.begin(), places.end(), places.begin());
    for (Index p : pairs_) sorted[places[shape.active[p]]++] = p;
    pairs_.swap(sorted);
  }

  Index width_;
  std::vector<Index> pairs_, labels_, starts_;
  std::vector<const float*> rows_;
  std::vector<float> factors_;
};

using Group = ByClass::Group;

}  // namespace

void sparse_linear(const Pairs& s, const float* x, const float* weight, const float* bias,
                   float* out) {
  const auto dots = micro().wta.dots;
  ByClass(s, x, nullptr).each(s.size(), [&](const Group& g, float* sums) {
    dots(weight + g.label * s.width, weight + g.next * s.width, g.samples.rows, g.samples.count,
         s.width, sums);
    for (Index i = 0; i < g.samples.count; ++i)
      out[g.pairs[i]] = sums[i] + (bias ? bias[g.label] : 0);
  });
}

void sparse_input_grad(const Pairs& s, const float* grad, const float* weight, float* dx) {
  parallel(s.batch, [&](Index, Index begin, Index end) {
    std::vector<const float*> rows(s.count);
    for (Index b = begin; b < end; ++b) {
      for (Index a = 0; a < s.count; ++a) rows[a] = weight + s.active[b * s.count + a] * s.width;
      micro().wta.blend({rows.data(), grad + b * s.count, s.count, s.width}, dx + b * s.width);
    }
  });
}

void sparse_weight_grad(const Pairs& s, const float* grad, const float* x, float* dw) {
  prefer_huge_pages(dw, s.classes * s.width);
  std::vector<char> written(s.classes);
  ByClass(s, x, grad).each(0, [&](const Group& g, float*) {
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
  ByClass(s, x, grad).each(s.width, [&](const Group& g, float* row) {
    micro().wta.blend(g.samples, row);
    norms[g.label] = micro().spread(row, s.width, 0);
  });
}

void sparse_sgd(const Pairs& s, const float* grad, const float* x, Descent rule, float* weight,
                float* momentum, bool* dirty) {
  ByClass(s, x, grad).each(0, [&](const Group& g, float*) {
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
  ByClass(s, x, grad).each(0, [&](const Group& g, float*) {
    const Index at = g.label * s.width;
    const float last = rule.last_steps[g.label], gap = step - last;
    micro().wta.adamw(g.samples, 0 <= gap && gap < kRecent ? recent[int(gap)] : rule.row(last),
                      weight + at, exp_avg + at, exp_avg_sq + at, (g.next - g.label) * s.width);
    rule.last_steps[g.label] = step, dirty[g.label] = true;
  });
}

}  // namespace lit_shift::cpu
