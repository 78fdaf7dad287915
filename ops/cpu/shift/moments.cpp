// moments.h has the formulas and the tiling.
#include "moments.h"

namespace lit_shift::cpu {

void MomentAccumulator::add(const float* const* table, Index samples, Index pixels, double* sums,
                            double* products) {
  const MicroKernels& kernels = micro();
  const Index count = samples * pixels;
  std::fill(means_.begin(), means_.end(), 0.0);
  kernels.sum_rows(table, samples, rows_, pixels, means_.data());
  for (Index r = 0; r < rows_; ++r) {
    const float mean = means_[r] / count;
    for (Index s = 0; s < samples; ++s)
      kernels.subtract_mean(table[s * rows_ + r], pixels, mean, centred_.at(r * pitch_ + s * pixels));
    means_[r] = mean;
    sums[r] += means_[r] * count;
    for (Index j = 0; j <= r; ++j) products[r * rows_ + j] += means_[r] * count * means_[j];
  }
  sources_.fill(1, rows_, [&](Index, Index r) { return centred_.at(r * pitch_); });
  kernels.weight_grad({.a = sources_[0], .b = sources_[0], .a_rows = rows_, .b_rows = rows_, .samples = 1,
                       .pixels = count, .out = products, .prefetch = &prefetch, .lower = true});
}

MomentSums map_moments(const LazyMap& map) {
  const Index rows = map.channels / map.groups, chunk = chunk_samples(rows, map.pixels);
  ThreadSums sum_totals(map.batch, map.channels), product_totals(map.batch, map.channels * rows);
  parallel(map.batch, [&](Index worker, Index begin, Index end) {
    double *sums = sum_totals.of(worker), *products = product_totals.of(worker);
    MomentAccumulator moments(rows, map.pixels, chunk);
    InputRows sources;
    // Backwards, to meet in cache what the pass before this one touched last.
    for_chunks(0, end - begin, chunk, [&](Index done, Index samples) {
      const Index n = end - done - samples;
      for (Index group = 0; group < map.groups; ++group) {
        const Index first = group * rows, next = group + 1 < map.groups ? n : n - samples;
        for (Index s = n; s < n + samples; ++s) map.compute(s, group);
        moments.prefetch.clear();
        for (Index s = std::max(next, begin); s < next + samples; ++s)
          map.prefetch_inputs(s, (group + 1) % map.groups, moments.prefetch);
        sources.fill(samples, rows, [&](Index s, Index r) {
          return map.data + ((n + s) * map.channels + first + r) * map.pixels;
        });
        moments.add(sources[0], samples, map.pixels, sums + first, products + first * rows);
      }
    });
  });
  return {map.batch * map.pixels, sum_totals.take(), product_totals.take()};
}

}  // namespace lit_shift::cpu
