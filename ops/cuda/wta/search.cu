// A query's k highest logits, from an upper bound on each one; lit_shift/functional/bounded_topk.py has the formula.
//
// Layout. The codes are the CPU's; see `CodeLayout`. A query is rounded to int8, and in each run of eight its even
// coordinates come before its odd ones, which is how two bytes of a row's code unpack.
//
// Tiling. The scan is bound by reading the codes. A warp takes a block of 64 rows, whose codes are consecutive, and
// unpacks them into the rows of an int8 product on tensor cores. Its eight columns are queries, so eight cost what one
// does. The host cannot follow the rounds of the CPU's kernel, so there are just two, and a warp computes a logit:
//   1. The classes are dealt into groups, and the one with the highest bound in each is a *seed*.
//   2. Every other class whose bound reaches the seeds' k-th logit is listed. The list has no fixed order, but its
//      keys are distinct, so the result repeats bit for bit.
#include <cfloat>

#include "rows.cuh"
#include "topk.cuh"

namespace lit_shift::cuda {
namespace {

constexpr int kBlock = CodeLayout::kBlock, kTile = 8;
constexpr Index kPiece = 32;  // the samples that share a workspace, and its launches
// kCodeValues are -10, -3, 3 and 10 of this unit, to within 0.05%. A byte holds each.
constexpr float kCodeUnit = 0.151f;
constexpr unsigned kCodeLevels = 0x0a03fdf6;

struct Query {
  double common;  // x . centre, which the bounds lack
  float step, margin, along;
  unsigned listed;  // which may be more than the list holds
};

// Each array has a row for each sample.
struct Work {
  Index coded, classes, seeds, slots;
  Query* queries;
  float *parts, *turned;  // [coded]: turned within the blocks, and across them too
  std::int8_t* levels;    // [coded]
  float* bounds;          // [classes], with -inf for those that are ruled out or are seeds
  Key* keys;              // [slots]: the seeds, with 0 for an empty group, and then the list
};

struct Max {
  template <class T>
  LIT_SHIFT_DEVICE T operator()(T a, T b) const { return max(a, b); }
};

// Keys rank as their values do. NaN is highest, and among equals the first class wins, as in argmax.
LIT_SHIFT_DEVICE std::int32_t flip_negative(std::int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }
LIT_SHIFT_DEVICE Key key_for(float value, unsigned label) {
  return key_of(value != value ? INT32_MAX : value == 0 ? 0 : flip_negative(__float_as_uint(value)), label);
}
LIT_SHIFT_DEVICE float value_of(Key key) { return key ? __uint_as_float(flip_negative(score_of(key))) : -INFINITY; }
LIT_SHIFT_DEVICE unsigned class_of(Key key) { return ~unsigned(key); }

// A thread for each coordinate. Many blocks read the matrices, which one would take long over.
LIT_SHIFT_KERNEL turn_kernel(const Search s, const Work w) {
  if (thread_index() >= s.batch * w.coded) return;
  const unsigned index = thread_index(), sample = index / unsigned(w.coded), j = index % unsigned(w.coded);
  const int size = s.turn.size, first = j - j % size, present = min(int(s.exact.width) - first, size);
  const float *x = s.x + sample * s.exact.width, *column = s.turn.within + Index(first) * size + j % size;
  float sum = 0;
  _Pragma("unroll 16") for (int i = 0; i < present; ++i) sum += x[first + i] * column[Index(i) * size];
  w.parts[index] = sum;
}

// A block for each sample. A thread reads back only what it wrote itself.
LIT_SHIFT_KERNEL query_kernel(const Search s, const Work w) {
  const Index sample = blockIdx.x;
  const int size = s.turn.size, blocks = s.turn.blocks;
  float* query = w.turned + sample * w.coded;
  double common = 0, product = 0, mean_squares = 0, squares = 0;
  _Pragma("unroll 1") for (int j = threadIdx.x; j < w.coded; j += kThreads) {
    const float *factors = s.turn.across + Index(j / size) * blocks, *parts = w.parts + sample * w.coded + j % size;
    float sum = 0;
    _Pragma("unroll 8") for (int block = 0; block < blocks; ++block) sum += factors[block] * parts[block * size];
    const double mean = s.turned_mean[j];
    query[j] = sum, product += sum * mean, mean_squares += mean * mean;
    if (j < s.exact.width) common += double(s.x[sample * s.exact.width + j]) * s.centre[j];
  }
  common = block_reduce(common), product = block_reduce(product), mean_squares = block_reduce(mean_squares);
  const float along = mean_squares > 0 ? product / mean_squares : 0;
  float largest = 0;
  _Pragma("unroll 1") for (int j = threadIdx.x; j < w.coded; j += kThreads) {
    const float rest = query[j] -= along * s.turned_mean[j];
    largest = fmaxf(largest, fabsf(rest)), squares += double(rest) * rest;
  }
  const float step = fmaxf(block_reduce(largest, Max{}) / 127, FLT_MIN), norm = sqrt(block_reduce(squares));
  // Where the norm is not finite, neither are the bounds.
  _Pragma("unroll 1") for (int j = threadIdx.x; j < w.coded; j += kThreads)
    w.levels[sample * w.coded + j / 8 * 8 + j % 2 * 4 + j % 8 / 2] = norm < INFINITY ? int(rintf(query[j] / step)) : 0;
  if (threadIdx.x == 0) w.queries[sample] = {common, step * kCodeUnit, s.deviations * norm, along, 0};
}

// Adds the products of a block's rows with a tile's queries to sums[m], whose rows are the places 8g + 2m and
// 8g + 2m + 1 in the block. A lane takes eight coordinates of its eight rows at a time; `levels` is of query g.
LIT_SHIFT_DEVICE void multiply_block(const std::uint8_t* codes, const std::int8_t* levels, int runs, int (&sums)[4][4]) {
  constexpr int kSteps = 4;
  const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  _Pragma("unroll 1") for (int first = 0; first < runs; first += 4 * kSteps) {
    // Without a branch among them, all loads are under way at once.
    Words<8> lows[kSteps], highs[kSteps], queries[kSteps];
    LIT_SHIFT_UNROLL for (int step = 0; step < kSteps; ++step) {
      const int run = min(first + 4 * step + t, runs - 1);
      const auto* own = reinterpret_cast<const Words<8>*>(codes + run * 2 * kBlock) + g;
      lows[step] = own[0], highs[step] = own[kBlock / 8];
      queries[step] = reinterpret_cast<const Words<8>*>(levels)[run];
    }
    LIT_SHIFT_UNROLL for (int step = 0; step < kSteps; ++step) {
      const unsigned kept = first + 4 * step + t < runs ? ~0u : 0;
      LIT_SHIFT_UNROLL for (int m = 0; m < 4; ++m) {
        // Each half has the 16 bits of one row, and each of its nibbles then selects a level.
        const unsigned two = __byte_perm(lows[step].words[m / 2], highs[step].words[m / 2], m % 2 ? 0x7362 : 0x5140);
        const unsigned evens = two & 0x33333333, odds = two >> 2 & 0x33333333;
        const unsigned a[] = {look_up_bytes(kCodeLevels, evens), look_up_bytes(kCodeLevels, evens >> 16),
                              look_up_bytes(kCodeLevels, odds), look_up_bytes(kCodeLevels, odds >> 16)};
        mma<std::int8_t>(sums[m], a, queries[step].words[0] & kept, queries[step].words[1] & kept);
      }
    }
  }
}

using BoundsMemory = int[kWarps][kTile][kBlock];

// Neighbours in the grid take the same rows for other tiles, and so find the codes in L2.
LIT_SHIFT_KERNEL bounds_kernel(const Search s, const Work w) {
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const unsigned tiles = ceil_div(s.batch, kTile);
  const int first = blockIdx.x % tiles * kTile, samples = min(int(s.batch) - first, kTile);
  const Index first_row = (Index(blockIdx.x / tiles) * kWarps + warp) * kBlock;
  if (first_row >= w.classes) return;
  int sums[4][4] = {};
  multiply_block(s.rows.codes + first_row * (w.coded / 4), w.levels + (first + min(lane / 4, samples - 1)) * w.coded,
                 w.coded / 8, sums);
  auto& by_row = shared<BoundsMemory>()[warp];
  LIT_SHIFT_UNROLL for (int i = 0; i < 16; ++i) {
    const int place = lane / 4 * 8 + i / 2;
    by_row[lane % 4 * 2 + i % 2][place % 4 * 16 + place / 4] = sums[i / 4][i % 4];
  }
  __syncwarp();
  LIT_SHIFT_UNROLL for (int half = 0; half < kBlock; half += kWarp) {
    const Index n = first_row + half + lane;
    if (n >= w.classes) break;
    const unsigned scales = s.rows.scales[n];
    const float gain = __uint_as_float(scales & 0xffff0000), deviation = __uint_as_float(scales << 16);
    const float anchor = s.rows.anchors[n], bias = s.bias ? s.bias[n] : 0;
    _Pragma("unroll 1") for (int i = 0; i < samples; ++i) {
      const Query& q = w.queries[first + i];
      const float bound = by_row[i][half + lane] * (q.step * gain) + (q.margin * deviation + (q.along * anchor + bias));
      const bool is_permitted = !s.permitted.data || s.permitted.row(first + i)[n];
      w.bounds[(first + i) * w.classes + n] = !is_permitted ? -INFINITY : bound < INFINITY ? bound : INFINITY;
    }
  }
}

// A block for each sample.
LIT_SHIFT_KERNEL exclude_kernel(const Search s, const Work w) {
  for (Index i = threadIdx.x; i < s.excluded.columns; i += kThreads)
    if (const Index n = s.excluded.row(blockIdx.x)[i]; 0 <= n && n < w.classes)
      w.bounds[blockIdx.x * w.classes + n] = -INFINITY;
}

// The key of a class's logit, rounded as the dense layer's is. A whole warp calls it.
template <class T, int kCount>
LIT_SHIFT_DEVICE Key exact_key(const Search& s, Index sample, unsigned n) {
  using Row = RowFragment<kCount>;
  const Index width = s.exact.width;
  const T* weight = static_cast<const T*>(s.exact.weight) + n * width;
  float sum = 0, squares = 0;
  _Pragma("unroll 1") for (Index first = 0; first < width; first += Row::kColumns) {
    const int left = Row::left(width, first);
    const Row row = Row::of(weight + first, left);
    sum += row.dot(Row::of(s.x + sample * width + first, left)), squares += row.dot(row);
  }
  sum = warp_reduce(sum);
  if (s.exact.unit)
    if (const float norm = sqrtf(warp_reduce(squares)); norm != 0) sum /= norm;
  return key_for(to_float(from_float<T>(sum + (s.bias ? s.bias[n] : 0))), n);
}

using SeedMemory = Key[kWarps][kWarp];

// The class with the highest bound in the group of this warp, or 0. Class n is in group n % seeds, because likely
// classes often lie side by side. The block reads for all its warps, in runs of 32 bytes.
LIT_SHIFT_DEVICE Key seed_of(const float* bounds, const Work& w, unsigned first_group) {
  const unsigned group = threadIdx.x % kWarps, part = threadIdx.x / kWarps;
  Key best = 0;
  _Pragma("unroll 4") for (Index n = part * w.seeds + first_group + group; n < w.classes; n += kWarp * w.seeds)
    if (const float bound = bounds[n]; bound > -INFINITY) best = max(best, key_for(bound, n));
  shared<SeedMemory>()[group][part] = best;
  __syncthreads();
  return warp_reduce(shared<SeedMemory>()[threadIdx.x / kWarp][threadIdx.x % kWarp], Max{});
}

// A warp for each group.
template <class T, int kCount>
LIT_SHIFT_KERNEL seeds_kernel(const Search s, const Work w) {
  const unsigned parts = w.seeds / kWarps, sample = blockIdx.x / parts, first = blockIdx.x % parts * kWarps;
  float* bounds = w.bounds + sample * w.classes;
  Key key = seed_of(bounds, w, first);
  if (key) key = exact_key<T, kCount>(s, sample, class_of(key));
  if (threadIdx.x % kWarp) return;
  w.keys[sample * w.slots + first + threadIdx.x / kWarp] = key;
  if (key) bounds[class_of(key)] = -INFINITY;
}

// Each of a sample's `parts` blocks finds the k-th seed for itself, which is faster than another launch.
LIT_SHIFT_KERNEL list_kernel(const Search s, const Work w, unsigned parts) {
  const Index sample = blockIdx.x / parts;
  Key* keys = w.keys + sample * w.slots;
  const Key threshold = topk_threshold(w.seeds, s.k, [=](Index i) { return keys[i]; });
  Key reversed = 0;
  for (Index i = threadIdx.x; i < w.seeds; i += kThreads) reversed = max(reversed, keys[i] >= threshold ? ~keys[i] : 0);
  const float kth = value_of(~block_reduce(reversed, Max{}));
  // A class that is rounded up to the k-th logit, or within the sums' error of it, is computed too.
  const float rounding = s.exact.is_float16 ? fmaxf(fabsf(kth) * 0x1p-11f, 0x1p-25f)
                                            : fabsf(kth) * (s.exact.is_bfloat16 ? 0x1p-8f : 0x1p-21f);
  const float cut = fmaxf(double(kth) - rounding - w.queries[sample].common, -FLT_MAX);
  _Pragma("unroll 1") for (Index n = blockIdx.x % parts * kThreads + threadIdx.x; n < w.classes; n += parts * kThreads)
    if (w.bounds[sample * w.classes + n] >= cut)
      if (const unsigned slot = atomicAdd(&w.queries[sample].listed, 1u); slot < s.limit) keys[w.seeds + slot] = key_for(0, n);
}

// The warps of a sample's `parts` blocks share out its list.
template <class T, int kCount>
LIT_SHIFT_KERNEL listed_kernel(const Search s, const Work w, unsigned parts) {
  const unsigned sample = blockIdx.x / parts, listed = w.queries[sample].listed;
  if (listed > s.limit) return;
  Key* keys = w.keys + sample * w.slots + w.seeds;
  for (unsigned i = blockIdx.x % parts * kWarps + threadIdx.x / kWarp; i < listed; i += parts * kWarps) {
    const Key key = exact_key<T, kCount>(s, sample, class_of(keys[i]));
    if (threadIdx.x % kWarp == 0) keys[i] = key;
  }
}

struct BestMemory {
  static constexpr Index kSorted = 1024;
  TopkMemory counters;
  Key best[kSorted];
};

// A block for each sample. Reversed keys sort into the right order; too many for shared memory do so in `classes`.
LIT_SHIFT_KERNEL best_kernel(const Search s, const Work w) {
  const Index sample = blockIdx.x, listed = w.queries[sample].listed, size = w.seeds + (listed > s.limit ? 0 : listed);
  const Key* keys = w.keys + sample * w.slots;
  Index* classes = s.classes + sample * s.k;
  Key* best = s.k <= BestMemory::kSorted ? shared<BestMemory>().best : reinterpret_cast<Key*>(classes);
  for (Index i = threadIdx.x; i < s.k; i += kThreads) best[i] = ~Key{};
  const Key threshold = topk_threshold(size, s.k, [=](Index i) { return keys[i]; });
  unsigned computed = 0;
  for (Index i = threadIdx.x; i < size; i += kThreads)
    if (const Key key = keys[i]) {
      ++computed;
      if (key >= threshold) best[atomicAdd(&shared<TopkMemory>().taken, 1u)] = ~key;
    }
  sort_ascending(best, s.k);
  const bool is_finite = value_of(~best[0]) < INFINITY;
  computed = block_reduce(computed);
  for (Index i = threadIdx.x; i < s.k; i += kThreads) {
    const Key key = ~best[i];
    s.values[sample * s.k + i] = value_of(key), classes[i] = key ? Index(class_of(key)) : -1;
  }
  const bool is_settled = is_finite && listed <= s.limit && computed <= s.limit;
  if (threadIdx.x == 0) s.computed[sample] = is_settled ? computed : -1 - Index(computed);
}

template <class T>
void search_piece(const Search& s, const Work& w) {
  // So many blocks for each sample fill the GPU.
  const Index resident = ceil_div(4 * device_limits().multiprocessors, s.batch);
  const unsigned listers = std::min(resident, ceil_div(w.classes, 4 * kThreads));
  launch(turn_kernel, ceil_div(s.batch * w.coded, kThreads), 0, s, w);
  launch(query_kernel, s.batch, kReduceBytes, s, w);
  launch(bounds_kernel, ceil_div(s.batch, kTile) * ceil_div(w.classes, kWarps * kBlock), sizeof(BoundsMemory), s, w);
  if (s.excluded.data) launch(exclude_kernel, s.batch, 0, s, w);
  by_alignment<T>(s.exact.width, {s.x, s.exact.weight}, [&](auto n) {
    launch(seeds_kernel<T, n.value>, s.batch * w.seeds / kWarps, sizeof(SeedMemory), s, w);
    launch(list_kernel, s.batch * listers, sizeof(TopkMemory), s, w, listers);
    launch(listed_kernel<T, n.value>, s.batch * resident, 0, s, w, unsigned(resident));
  });
  launch(best_kernel, s.batch, sizeof(BestMemory), s, w);
}

}  // namespace

void bounded_topk(const Search& all) {
  if (reinterpret_cast<std::uintptr_t>(all.rows.codes) % 8) fail_argument("codes must start at a multiple of 8 bytes");
  const Index most = std::min(all.batch, kPiece), coded = 4 * all.rows.layout.codes_per_row, classes = all.rows.layout.rows;
  // With four groups for each of the k best, few of those share one.
  const Index seeds = round_up(std::max(std::min<Index>(classes / 512, 2048), 4 * all.k + 8), kWarps), slots = seeds + all.limit;
  const Workspace<Query> queries(most);
  const Workspace<float> floats(most * (2 * coded + classes));
  const Workspace<std::int8_t> levels(most * coded);
  const Workspace<Key> keys(most * slots);
  const Work w{coded, classes, seeds, slots, queries.at(), floats.at(), floats.at(most * coded), levels.at(),
               floats.at(2 * most * coded), keys.at()};
  for (Index first = 0; first < all.batch; first += kPiece) {
    Search s = all;
    s.batch = std::min(all.batch - first, kPiece), s.x += first * s.exact.width;
    s.permitted.data = all.permitted.row(first), s.excluded.data = all.excluded.row(first);
    s.values += first * s.k, s.classes += first * s.k, s.computed += first;
    if (s.exact.is_bfloat16) search_piece<__nv_bfloat16>(s, w);
    else if (s.exact.is_float16) search_piece<__half>(s, w);
    else search_piece<float>(s, w);
  }
}

}  // namespace lit_shift::cuda
