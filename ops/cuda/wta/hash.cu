// Hashes rows into codes, and sorts classes into hash tables by their codes.
//
// A block reads a few rows into shared memory in order, and its threads pick their windows' scattered
// values from there. Rows too wide for that are read where they lie.
#include "../launch.cuh"
#include "kernels.h"

namespace lit_shift::cuda {
namespace {

constexpr int kHashRows = kWarps;

template <class T, class Code>
LIT_SHIFT_KERNEL hash_kernel(const Windows w, const CodeLayout layout, const T* rows,
                             const float* centre, const bool* dirty, bool abstain, int staged,
                             Code* codes, float* spreads) {
  const int count = max(staged, 1), pitch = w.width + 1;
  const Index first = Index(blockIdx.x) * count;
  const auto wanted = [&](int r) { return first + r < layout.rows && (!dirty || dirty[first + r]); };
  const auto value = [&](int r, Index i) {
    return widen(rows[(first + r) * w.width + i]) - (centre ? centre[i] : 0);
  };
  float* copies = &shared<float>();
  for (int r = 0; r < staged; ++r)
    if (wanted(r))
      for (int i = threadIdx.x; i < w.width; i += kThreads) copies[r * pitch + i] = value(r, i);
  __syncthreads();

  if (const int r = threadIdx.x / kWarp; spreads && r < count && wanted(r)) {
    double squares = 0;
    for (Index i = threadIdx.x % kWarp; i < w.width; i += kWarp) {
      const float v = staged ? copies[r * pitch + i] : value(r, i);
      squares += v * v;
    }
    squares = across_lanes(squares);
    if (threadIdx.x % kWarp == 0) spreads[first + r] = sqrt(squares / w.width);
  }

  // Neighbouring threads take one code of different rows, and so share the coordinates' loads.
  for (int task = threadIdx.x; task < count * layout.per_row; task += kThreads) {
    const int r = task % count, c = task / count;
    if (!wanted(r)) continue;
    unsigned code = 0;
    bool flat = false;
    for (int s = min((c + 1) * layout.join, w.sections) - 1; s >= c * layout.join; --s) {
      float best = -INFINITY, worst = INFINITY;
      int winner = 0;
      for (int e = 0; e < w.window; ++e) {
        const unsigned i = min(unsigned(w.coordinates[s * w.window + e]), unsigned(w.width - 1));
        const float v = staged ? copies[r * pitch + i] : value(r, i);
        if (v > best) best = v, winner = e;
        if (v < worst) worst = v;
      }
      code = code * layout.radix + winner, flat |= !(worst < best);
    }
    codes[layout.at(first + r, c)] = abstain && flat ? Code(-1) : Code(code);
  }
}

// A counting sort, with a block for each table.
LIT_SHIFT_KERNEL tables_kernel(const CodeLayout layout, const std::int16_t* codes, const Tables t) {
  const Index h = blockIdx.x;
  std::int32_t* starts = t.starts + h * (t.buckets + 1);
  const auto bucket = [&](Index n) { return min(max(int(codes[layout.at(n, h)]), 0), int(t.buckets - 1)); };
  for (Index n = threadIdx.x; n < t.classes; n += kThreads) atomicAdd(starts + bucket(n), 1);
  __syncthreads();

  // Each thread turns the counts of a stretch of buckets into their ends.
  auto& totals = shared<std::int32_t[kThreads]>();
  const Index stretch = ceil_div(t.buckets + 1, kThreads);
  const Index begin = threadIdx.x * stretch, end = min(begin + stretch, t.buckets + 1);
  std::int32_t sum = 0;
  for (Index b = begin; b < end; ++b) sum += starts[b];
  totals[threadIdx.x] = sum;
  __syncthreads();
  sum = 0;
  for (unsigned before = 0; before < threadIdx.x; ++before) sum += totals[before];
  for (Index b = begin; b < end; ++b) starts[b] = sum += starts[b];
  __syncthreads();

  for (Index n = threadIdx.x; n < t.classes; n += kThreads)
    t.members[h * t.classes + atomicAdd(starts + bucket(n), -1) - 1] = n;
}

}  // namespace

template <class T, class Code>
void hash(const Windows& windows, const CodeLayout& layout, const T* rows, const float* centre,
          const bool* dirty, bool abstain, Code* codes, float* spreads) {
  const Index row_bytes = (windows.width + 1) * sizeof(float);
  const Index staged = std::min<Index>(kMostShared / row_bytes, kHashRows);
  launch(hash_kernel<T, Code>, ceil_div(layout.rows, std::max<Index>(staged, 1)), staged * row_bytes,
         windows, layout, rows, centre, dirty, abstain, staged, codes, spreads);
}

void fill_tables(const CodeLayout& layout, const std::int16_t* codes, const Tables& tables) {
  zero(tables.starts, tables.hashes * (tables.buckets + 1));
  launch(tables_kernel, tables.hashes, sizeof(std::int32_t[kThreads]), layout, codes, tables);
}

#define INSTANTIATE(T)                                                                             \
  template void hash(const Windows&, const CodeLayout&, const T*, const float*, const bool*, bool, \
                     std::uint8_t*, float*);                                                       \
  template void hash(const Windows&, const CodeLayout&, const T*, const float*, const bool*, bool, \
                     std::int16_t*, float*);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)

}  // namespace lit_shift::cuda
