// Hashes rows into codes, and sorts classes into hash tables by their codes:
//   winner[row][s] = argmax over e of (row - centre)[coordinates[s][e]]
//   code[row][c] = sum over i of winner[row][c * sections_per_code + i] * radix^i
//
// Layout. Rows are row-major, and `CodeLayout` has the codes' layout.
//
// Tiling. A block reads up to 32 rows into shared memory in order, and its threads pick their windows'
// scattered values from there. A warp's lanes take one window of different rows, so they share the
// coordinates' loads and meet no bank conflict. Rows too wide for that are read where they lie.
#include <bit>

#include "../launch.cuh"
#include "kernels.h"

namespace lit_shift::cuda {
namespace {

// Code c of the row whose value at coordinate i is value(i).
template <class Code, class Value>
LIT_SHIFT_DEVICE Code code_of(const HashWindows& w, const CodeLayout& layout, int c, bool abstain,
                              Value value) {
  const int sections_per_code = layout.sections_per_code, window = w.window;
  unsigned code = 0;
  bool flat = false;
  for (int s = min((c + 1) * sections_per_code, int(w.sections)) - 1; s >= c * sections_per_code; --s) {
    const std::int32_t* coordinates = w.coordinates + s * window;
    float best = -INFINITY, worst = INFINITY;
    int winner = 0;
    _Pragma("unroll 8") for (int e = 0; e < window; ++e) {
      const float v = value(min(unsigned(coordinates[e]), unsigned(w.width - 1)));
      if (v > best) best = v, winner = e;
      worst = fminf(worst, v);
    }
    code = code * unsigned(layout.radix) + winner, flat |= !(worst < best);
  }
  return abstain && flat ? Code(-1) : Code(code);
}

// A block takes 2^row_bits rows.
template <class T, class Code>
LIT_SHIFT_KERNEL hash_kernel(const HashWindows w, const CodeLayout layout, const T* rows,
                             const float* centre, const bool* dirty, bool abstain, int row_bits,
                             bool staged, Code* codes, float* rms) {
  constexpr int kLoads = 16;
  const int count = 1 << row_bits, pitch = w.width | 1, lane = threadIdx.x % kWarp;
  const Index first = Index(blockIdx.x) << row_bits;
  const bool exists = lane < count && first + lane < layout.rows;
  const unsigned wanted = __ballot_sync(0xffffffff, exists && (!dirty || dirty[first + lane]));
  if (!wanted) return;
  float* copies = &shared<float>();
  for (int r = threadIdx.x / kWarp; r < count; r += kWarps) {
    if (!(wanted >> r & 1)) continue;
    double squares = 0;
    for (Index start = lane; start < w.width; start += kLoads * kWarp) {
      const T* row = rows + (first + r) * w.width + start;
      const int left = min(w.width - start, Index{kLoads * kWarp});
      float values[kLoads], means[kLoads];
      LIT_SHIFT_UNROLL for (int i = 0; i < kLoads; ++i) {
        values[i] = i * kWarp < left ? to_float(row[i * kWarp]) : 0;
        means[i] = i * kWarp < left && centre ? centre[start + i * kWarp] : 0;
      }
      LIT_SHIFT_UNROLL for (int i = 0; i < kLoads; ++i) {
        const float v = values[i] - means[i];
        squares += v * v;
        if (staged && i * kWarp < left) copies[r * pitch + int(start) + i * kWarp] = v;
      }
    }
    squares = warp_reduce(squares);
    if (rms && lane == 0) rms[first + r] = sqrt(squares / w.width);
  }
  __syncthreads();

  const int r = threadIdx.x % count;
  if (!(wanted >> r & 1)) return;
  const float* copy = copies + (staged ? r * pitch : 0);
  const T* row = rows + (first + r) * w.width;
  const auto from_copy = [=](unsigned i) { return copy[i]; };
  const auto from_row = [=](unsigned i) { return to_float(row[i]) - (centre ? centre[i] : 0); };
  codes += layout.at(first + r, 0);
  for (int c = threadIdx.x >> row_bits; c < layout.codes_per_row; c += kThreads >> row_bits)
    codes[c * CodeLayout::kBlock] = staged ? code_of<Code>(w, layout, c, abstain, from_copy)
                                           : code_of<Code>(w, layout, c, abstain, from_row);
}

// A counting sort, with a block for each table.
LIT_SHIFT_KERNEL tables_kernel(const CodeLayout layout, const std::int16_t* codes, const HashTables t) {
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
void hash(const HashWindows& windows, const CodeLayout& layout, const T* rows, const float* centre,
          const bool* dirty, bool abstain, Code* codes, float* rms) {
  // Three blocks share a multiprocessor where it is large, so that some load while others compare.
  const Index row_bytes = (windows.width | 1) * sizeof(float);
  const Index fitting = std::max<Index>(device_limits().shared_bytes / 3, kMaxSharedBytes) / row_bytes;
  const int row_bits = std::bit_width(std::clamp<std::size_t>(fitting, 1, kWarp)) - 1;
  launch(hash_kernel<T, Code>, ceil_div(layout.rows, 1 << row_bits), fitting ? row_bytes << row_bits : 0,
         windows, layout, rows, centre, dirty, abstain, row_bits, fitting > 0, codes, rms);
}

void fill_tables(const CodeLayout& layout, const std::int16_t* codes, const HashTables& tables) {
  zero(tables.starts, tables.hashes * (tables.buckets + 1));
  launch(tables_kernel, tables.hashes, sizeof(std::int32_t[kThreads]), layout, codes, tables);
}

#define INSTANTIATE(T)                                                                                 \
  template void hash(const HashWindows&, const CodeLayout&, const T*, const float*, const bool*, bool, \
                     std::uint8_t*, float*);                                                           \
  template void hash(const HashWindows&, const CodeLayout&, const T*, const float*, const bool*, bool, \
                     std::int16_t*, float*);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)
#undef INSTANTIATE

}  // namespace lit_shift::cuda
