// Groups (sample, class) pairs by class, so that each chosen weight row is visited once.
//
// It is a counting sort. The threads share out the classes, and each places its own classes' pairs in
// the order of the samples, which fixes the order of sums.
#pragma once

#include <utility>

#include "../micro/micro.h"
#include "../runtime.h"

namespace lit_shift::cpu {

struct ActivePair {
  std::uint32_t sample;
  union {
    std::uint32_t place;  // among the sample's active classes
    float grad;
  };
};

// One class, its pairs and their samples' rows; `next` is the class that the thread takes next.
struct ClassPairs {
  Index label, next;
  const ActivePair* pairs;
  WeightedSum samples;
};

// Calls body(group, workspace) for every class that has pairs, with a workspace of at least `floats`,
// and of one for each pair. With `grad`, pairs whose gradient is zero are left out, and the others
// carry it as a factor.
template <class Body>
void for_each_class(const ActivePairs& s, const float* x, const float* grad, Index floats, Body body,
                    Index threads = thread_count()) {
  const auto counts = [&](Index p) { return !grad || grad[p] != 0; };
  // `labels` has the classes with pairs, and `starts` where each one's begin. `ends` follows the sort.
  std::vector<Index> labels, starts{0};
  const bool sorted = std::is_sorted(s.active, s.active + s.size());  // as a single sample's are
  std::vector<Index> ends(sorted ? 0 : s.classes);
  if (sorted) {
    for (Index p = 0; p < s.size(); ++p) {
      if (!counts(p)) continue;
      if (labels.empty() || labels.back() != s.active[p])
        labels.push_back(s.active[p]), starts.push_back(starts.back());
      ++starts.back();
    }
  } else {
    for (Index p = 0; p < s.size(); ++p) ends[s.active[p]] += counts(p);
    labels.resize(std::min(s.classes, s.size()) + 1), starts.resize(labels.size());
    Index groups = 0, total = 0;
    for (Index n = 0; n < s.classes; ++n) {
      const Index size = std::exchange(ends[n], total);
      labels[groups] = n, starts[groups] = total, groups += size > 0, total += size;
    }
    labels.resize(groups), starts.resize(groups + 1), starts[groups] = total;
  }

  // A row from memory costs about as much as kRowCost pairs from the cache.
  constexpr Index kRowCost = 4;
  const Index groups = labels.size(), workers = std::min(groups, threads);
  const Index cost = starts.back() + kRowCost * groups;
  std::vector<Index> edges(workers + 1, groups);
  for (Index g = 0, w = 0; g < groups && w < workers; ++g)
    while (w < workers && (starts[g] + kRowCost * g) * workers >= cost * w) edges[w++] = g;

  Workspace<ActivePair> pairs(starts.back());
  parallel(workers, [&](Index worker, Index, Index) {
    const Index begin = edges[worker], end = edges[worker + 1];
    if (begin == end) return;
    const Index lowest = labels[begin], highest = labels[end - 1];
    for (Index sample = 0, p = 0, next = starts[begin]; sample < s.batch; ++sample)
      for (Index place = 0; place < s.num_active; ++place, ++p) {
        const Index label = s.active[p];
        if (label < lowest || label > highest || !counts(p)) continue;
        ActivePair& pair = *pairs.at(sorted ? next++ : ends[label]++);
        pair.sample = sample;
        if (grad) pair.grad = grad[p];
        else pair.place = place;
      }

    Index longest = 0;
    for (Index g = begin; g < end; ++g) longest = std::max(longest, starts[g + 1] - starts[g]);
    Workspace<const float*> rows(longest);
    Workspace<float> factors(longest), workspace(std::max(floats, longest));
    for (Index g = begin; g < end; ++g) {
      const ActivePair* own = pairs.at(starts[g]);
      const Index size = starts[g + 1] - starts[g];
      for (Index i = 0; i < size; ++i)
        *rows.at(i) = x + own[i].sample * s.width, *factors.at(i) = grad ? own[i].grad : 0;
      body(ClassPairs{labels[g],
                      labels[std::min(g + 1, end - 1)],
                      own,
                      {rows.at(), factors.at(), size, s.width}},
           workspace.at());
    }
  });
}

}  // namespace lit_shift::cpu
