// Look-up scoring and selection; see `Quantizer` and `Selection`. A batch's scores are never stored.
// lookup.cuh has the formula and the layouts, and scan.cuh the tiling.
//
// 1. Each sample is quantized into levels.
// 2. A survey scores up to every 32nd tile of classes, and gives each sample a threshold that
//    somewhat more classes than it wants should reach.
// 3. The scan scores all classes, and lists those that reach it.
// 4. A block picks a sample's best from its lists. Where a list has overflowed, or all are too
//    short, it scores those classes again. So a threshold decides only the time, never the result.
//
// Under `Sampling` there are two rankings, each with its threshold, and one scan lists the classes that
// reach either. Step 4 then goes through the lists twice: for the certain classes, and for the drawn.
#include "scan.cuh"

namespace lit_shift::cuda {
namespace {

// The blocks also share out the depth steps' tables.
LIT_SHIFT_KERNEL quantize_kernel(const LookupArgs args) {
  const HashWindows& w = args.windows;
  const Index sample = blockIdx.x;
  const float* x = args.x + (args.first + sample) * w.width;
  double sum = 0, distance = 0;
  float least = x[0], most = x[0];
  for (Index i = threadIdx.x; i < w.width; i += kThreads)
    sum += x[i], least = fminf(least, x[i]), most = fmaxf(most, x[i]);
  const float mean = block_reduce(sum) / w.width;
  for (Index i = threadIdx.x; i < w.width; i += kThreads) distance += fabsf(x[i] - mean);
  const float deviation = block_reduce(distance) / w.width;
  least = block_reduce(least, [](float a, float b) { return fminf(a, b); });
  most = block_reduce(most, [](float a, float b) { return fmaxf(a, b); });

  Quantizer q = Quantizer::fit(least, most, mean, deviation, args.sampling.num_sampled > 0);
  int levels = 0;
  for (int i = threadIdx.x; i < w.sections * w.window; i += kThreads)
    levels += q.level(x[args.coordinate(0, i)]);
  q.expected_sum = block_reduce(levels) / w.window;
  if (threadIdx.x == 0) {
    const unsigned hash = args.sampling.num_sampled ? args.sampling.sample_hash(args.first + sample) : 0;
    args.samples[sample] = {q, unsigned(args.selection.rank(args.first + sample, 0)), hash, {}};
  }

  // A column that is left unwritten has no counts.
  const CountColumns& columns = args.columns;
  for (unsigned k = threadIdx.x; k < columns.count; k += kThreads)
    if (columns.by_coordinate || k % 16 < w.window)
      args.levels[k / kDepth * args.slab_bytes() + level_offset(sample, k % kDepth)] =
          q.level(x[columns.by_coordinate ? k : args.coordinate(k / 16, k % 16)]);

  const unsigned per_slab = columns.depth_steps / columns.slabs;
  for (unsigned i = thread_index(); i < columns.depth_steps * kTableSize; i += gridDim.x * kThreads) {
    const unsigned depth_step = i / kTableSize, place = i % 16;
    const unsigned first_code = (columns.by_coordinate ? depth_step % per_slab : depth_step) * columns.step_codes;
    const unsigned section = 2 * first_code + i % (kTableSize / 4) / 16 * 4 + i / (kTableSize / 4) % 4;
    unsigned column = kDepth;
    if (section < w.sections && place < w.window)
      column = (columns.by_coordinate ? args.coordinate(section, place) : 16 * section + place) -
               depth_step / per_slab * kDepth;
    args.tables[i] = count_bit(min(column, unsigned(kDepth)));
  }
}

// A block takes one ranking of one sample. The arguments say how many groups should reach each threshold.
LIT_SHIFT_KERNEL threshold_kernel(const LookupArgs args, unsigned by_score, unsigned with_noise) {
  const unsigned ranking = blockIdx.x % args.rankings(), wanted = ranking == kByScore ? by_score : with_noise;
  const Key* keys = args.group_keys + blockIdx.x * args.groups();
  const Key bound = wanted ? topk_threshold(args.groups(), wanted, [=](Index i) { return keys[i]; }) : kNever;
  if (threadIdx.x == 0) args.samples[blockIdx.x / args.rankings()].thresholds[ranking] = bound;
}

LIT_SHIFT_DEVICE std::int32_t rescore(const LookupArgs& args, const Quantizer& q, const float* x,
                                      unsigned label) {
  const std::uint8_t* codes = args.codes + args.layout.at(label, 0);
  int sum = 0;
  _Pragma("unroll 8") for (unsigned s = 0; s < unsigned(args.windows.sections); ++s) {
    const unsigned winner = codes[s / 2 * CodeLayout::kBlock] >> s % 2 * 4 & 15;
    if (winner < args.windows.window) sum += q.level(x[args.coordinate(s, winner)]);
  }
  return q.score(sum, args.terms.gain[label], args.terms.prior[label]);
}

struct __align__(16) RankedCandidate {
  Key key;
  Candidate candidate;
};

struct SelectMemory {
  TopkMemory counters;
  unsigned ends[kThreads];  // of each part's share of the classes that are candidates
};

// Prunes a pool of `held` to its `wanted` best. Returns a bound that just those reach.
LIT_SHIFT_DEVICE Key prune(RankedCandidate* pool, unsigned held, unsigned wanted) {
  unsigned& size = shared<TopkMemory>().taken;
  const Key bound = topk_threshold(held, wanted, [=](Index i) { return pool[i].key; });
  for (unsigned start = 0; start < held; start += kThreads) {
    const bool holds = start + threadIdx.x < held;
    const RankedCandidate entry = pool[holds ? start + threadIdx.x : 0];
    __syncthreads();
    if (holds && entry.key >= bound)
      if (const unsigned slot = atomicAdd(&size, 1u); slot < wanted) pool[slot] = entry;
  }
  __syncthreads();
  if (threadIdx.x == 0) size = wanted;  // more reach the bound only if ranks repeat
  __syncthreads();
  return bound;
}

// What a block looks for: its sample's `wanted` best classes in one ranking.
struct PoolSearch {
  Ranking ranking;
  unsigned wanted;
  Key certain;     // the ranking kWithNoise leaves out classes whose scores reach this, and the forced
  bool uses_lists;  // otherwise it scores all classes again
  RankedCandidate* pool;
  unsigned capacity;
};

// The pool takes the candidates, and is pruned to its best whenever it is nearly full, and at
// the end. Returns how many it then holds: fewer than wanted if too few reach the threshold.
LIT_SHIFT_DEVICE unsigned fill_pool(const LookupArgs& args, const SampleState& sample, const PoolSearch& search) {
  const Selection& c = args.selection;
  const Index own = blockIdx.x, index = args.first + own;
  const unsigned* found = args.found + own * args.parts;
  const Index* forced = c.forced + index * c.forced_count;
  const float* x = args.x + index * args.windows.width;
  const bool noisy = search.ranking == kWithNoise;
  auto& memory = shared<SelectMemory>();
  unsigned& size = memory.counters.taken;

  const unsigned listed = threadIdx.x < args.parts ? found[threadIdx.x] : 0;
  const unsigned tiles = threadIdx.x < args.parts ? (args.tiles - threadIdx.x - 1) / args.parts + 1 : 0;
  const bool again = !search.uses_lists || listed > args.capacity;
  memory.ends[threadIdx.x] = inclusive_sum(again ? tiles * kTileClasses : listed);
  if (threadIdx.x == 0) size = 0;
  __syncthreads();

  const Index scored = memory.ends[kThreads - 1], candidates = scored + (noisy ? 0 : c.forced_count);
  Key bound = noisy ? sample.thresholds[kWithNoise] : sample.thresholds[kByScore];
  if (!search.uses_lists) bound = 0;
  unsigned held = 0;
  for (Index first = 0; first < candidates; first += kThreads) {
    // The forced classes follow the others. Each stands once, at its first place among them.
    const Index i = first + threadIdx.x, forced_place = i < scored ? c.forced_count : i - scored;
    Candidate candidate{~0u, kForcedScore};
    if (i < scored) {
      unsigned part = 0;
      LIT_SHIFT_UNROLL for (int step = kThreads / 2; step; step /= 2) {
        part += memory.ends[part + step - 1] <= i ? step : 0;
      }
      const unsigned place = i - (part ? memory.ends[part - 1] : 0);
      if (!search.uses_lists || found[part] > args.capacity) {
        candidate.label = class_in_tile(part + place / kTileClasses * args.parts, place % 4, place / 4 % 8);
        if (candidate.label < c.classes) candidate.score = rescore(args, sample.quantizer, x, candidate.label);
      } else {
        candidate = args.lists[(own * args.parts + part) * args.capacity + place];
      }
    } else if (i < candidates) {
      if (const Index label = forced[forced_place]; 0 <= label && label < c.classes) candidate.label = label;
    }
    Key key = args.key(sample, candidate.label, candidate.score);
    bool qualifies = candidate.label < c.classes && key < search.certain;
    if (noisy) key = args.with_noise(sample, Sampling::odd_hash(candidate.label), key);
    qualifies &= key >= bound;
    for (Index f = 0; qualifies && f < forced_place; ++f) qualifies = forced[f] != candidate.label;
    if (qualifies) search.pool[atomicAdd(&size, 1u)] = {key, candidate};
    __syncthreads();
    held = size;
    __syncthreads();
    if (held > (first + kThreads < candidates ? search.capacity - kThreads : search.wanted))
      bound = prune(search.pool, held, search.wanted), held = search.wanted;
  }
  return held;
}

LIT_SHIFT_DEVICE Key min_key(const RankedCandidate* pool, unsigned size) {
  Key least = kNever;
  for (unsigned i = threadIdx.x; i < size; i += kThreads) least = min(least, pool[i].key);
  return block_reduce(least, [](Key a, Key b) { return min(a, b); });
}

// A sample's pool gets its certain classes, and behind them the drawn ones and the next.
LIT_SHIFT_KERNEL select_kernel(const LookupArgs args, RankedCandidate* pools, unsigned pool_size) {
  const Selection& c = args.selection;
  const SampleState sample = args.samples[blockIdx.x];
  RankedCandidate* pool = pools + Index(blockIdx.x) * pool_size;
  const unsigned certain = c.num_active == c.classes ? c.num_active : c.num_active - args.sampling.num_sampled;
  const unsigned ranked = c.num_active + (certain < c.num_active);

  unsigned size = 0;
  Key least = kNever;
  for (bool uses_lists = true; size < ranked;) {
    const Ranking ranking = size < certain ? kByScore : kWithNoise;
    const unsigned wanted = (ranking == kByScore ? certain : ranked) - size;
    const PoolSearch search{ranking, wanted, least, uses_lists, pool + size, pool_size - size};
    const unsigned held = fill_pool(args, sample, search);
    if (held < wanted && uses_lists) {
      uses_lists = false;
      continue;
    }
    if (args.sampling.num_sampled) least = min_key(search.pool, held);
    size += wanted, uses_lists = true;
  }

  const Index first = (args.first + blockIdx.x) * c.num_active;
  const auto is_active = [=](Index i) { return i < certain || pool[i].key != least; };
  if (threadIdx.x == 0) shared<TopkMemory>().taken = 0;
  __syncthreads();
  write_ascending(size, c.num_active, is_active, [=](Index i) { return pool[i].candidate.label; }, c.active + first);
  if (!args.sampling.num_sampled) return;
  __syncthreads();
  for (unsigned i = threadIdx.x; i < size; i += kThreads) {
    if (!is_active(i)) continue;
    const auto [label, score] = pool[i].candidate;
    Index place = first;
    for (unsigned span = c.num_active; span > 1; span -= span / 2)
      place += c.active[place + span / 2] <= label ? span / 2 : 0;
    args.sampling.probabilities[place] = i < certain ? 1 : args.sampling.probability(score, score_of(least));
  }
}

// How many surveyed groups should reach the threshold. Fewer than `count` classes then reach it only
// if the survey holds five standard deviations more than its share of the best.
Index groups_wanted(Index count, Index stride) {
  const double share = double(count) / stride;
  return std::min<Index>(count, share + 5 * std::sqrt(share) + 6);
}

}  // namespace

void select_by_lookup(const HashWindows& windows, const CodeLayout& layout, const float* x,
                      const std::uint8_t* codes, ScoreTerms terms, const Selection& selection,
                      const Sampling& sampling) {
  if (selection.batch == 0) return;
  if (reinterpret_cast<std::uintptr_t>(codes) % 4) fail("codes must be aligned to 4 bytes");
  LookupArgs args{windows, layout, CountColumns::of(windows), x, codes, terms, selection, sampling};
  args.reciprocal = (selection.tie_multiplier << 32) / selection.classes;
  args.tiles = 2 * layout.blocks();
  args.stride = 32;
  // However many of the best noisy keys are of certain classes, `most` hold the drawn and the next.
  const Index most = selection.num_active + (sampling.num_sampled > 0);
  while (args.stride > 1 && args.groups() < 4 * groups_wanted(most, args.stride)) args.stride /= 2;
  const Index by_score = groups_wanted(selection.num_active - sampling.num_sampled, args.stride);
  const Index with_noise = sampling.num_sampled ? groups_wanted(most, args.stride) : 0;
  const Index wanted = by_score + with_noise, sample_keys = args.rankings() * args.groups();
  const bool surveys = groups_wanted(most, args.stride) <= args.groups();

  // Lists have room for twice what passes if a group's classes, and their neighbours, score alike.
  const Index listed = std::min<Index>(2 * kGroup * wanted * args.stride, kTileClasses * args.tiles);
  const Index max_parts = std::min<Index>({device_limits().multiprocessors, kThreads, args.tiles});
  const Index pool_size = 2 * most + 8 * kThreads;
  const Index sample_bytes = sizeof(Key) * sample_keys + sizeof(Candidate) * listed +
                             sizeof(RankedCandidate) * pool_size + args.columns.slabs * kDepth;
  Index piece = std::min(ceil_div(kMaxWorkspaceBytes, sample_bytes), selection.batch);
  if (kBlockSamples < piece && piece < selection.batch) piece -= piece % kBlockSamples;
  args.parts = std::clamp<Index>(device_limits().multiprocessors / ceil_div(piece, kBlockSamples), 1, max_parts);
  args.capacity = ceil_div(listed, args.parts) + 2 * kTileClasses;
  args.batch = piece;

  const Workspace<SampleState> samples(piece);
  const Workspace<std::uint8_t> levels(args.columns.slabs * args.slab_bytes());
  const Workspace<unsigned> tables(args.columns.depth_steps * kTableSize);
  const Workspace<Key> group_keys(piece * sample_keys);
  const Workspace<Candidate> lists(piece * args.parts * args.capacity);
  const Workspace<unsigned> found(piece * args.parts);
  const Workspace<RankedCandidate> pools(piece * pool_size);
  args.samples = samples.at(), args.levels = levels.at(), args.tables = tables.at();
  args.group_keys = group_keys.at(), args.lists = lists.at(), args.found = found.at();
  auto scan = sampling.num_sampled ? scan_kernel<false, true, true> : scan_kernel<false, true>;
  if (args.columns.depth_steps > 1) scan = scan_kernel<false, false>;
  for (args.first = 0; args.first < selection.batch; args.first += piece) {
    args.batch = std::min(piece, selection.batch - args.first);
    const Index blocks = ceil_div(args.batch, kBlockSamples) * args.parts;
    launch(quantize_kernel, args.batch, kReduceBytes, args);
    if (surveys) {
      launch(scan_kernel<true, false>, blocks, sizeof(ScanMemory), args);
      launch(threshold_kernel, args.batch * args.rankings(), sizeof(TopkMemory), args, by_score, with_noise);
    }
    launch(scan, blocks, sizeof(ScanMemory), args);
    launch(select_kernel, args.batch, sizeof(SelectMemory), args, pools.at(), pool_size);
  }
}

}  // namespace lit_shift::cuda
