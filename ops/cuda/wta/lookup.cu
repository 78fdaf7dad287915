// Look-up scoring and selection; see `Quantiser` and `Choice`. A batch's scores are never stored.
//
// 1. Each sample is quantised into levels.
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

// The blocks also share out the chunks' tables.
LIT_SHIFT_KERNEL quantise_kernel(const Lookup job) {
  const Windows& w = job.windows;
  const Index sample = blockIdx.x;
  const float* x = job.x + (job.first + sample) * w.width;
  double sum = 0, distance = 0;
  float least = x[0], most = x[0];
  for (Index i = threadIdx.x; i < w.width; i += kThreads)
    sum += x[i], least = fminf(least, x[i]), most = fmaxf(most, x[i]);
  const float mean = across_block(sum) / w.width;
  for (Index i = threadIdx.x; i < w.width; i += kThreads) distance += fabsf(x[i] - mean);
  const float deviation = across_block(distance) / w.width;
  least = across_block(least, [](float a, float b) { return fminf(a, b); });
  most = across_block(most, [](float a, float b) { return fmaxf(a, b); });

  Quantiser q = Quantiser::fit(least, most, mean, deviation, job.sampling.count > 0);
  int levels = 0;
  for (int i = threadIdx.x; i < w.sections * w.window; i += kThreads)
    levels += q.level(x[job.coordinate(0, i)]);
  q.chance = across_block(levels) / w.window;
  if (threadIdx.x == 0) {
    const unsigned hash = job.sampling.count ? job.sampling.sample_hash(job.first + sample) : 0;
    job.samples[sample] = {q, unsigned(job.choice.rank(job.first + sample, 0)), hash, {}};
  }

  // A column that is left unwritten has no counts.
  const Columns& columns = job.columns;
  for (unsigned k = threadIdx.x; k < columns.count; k += kThreads)
    if (columns.by_coordinate || k % 16 < w.window)
      job.levels[k / kDepth * job.slab_bytes() + level_offset(sample, k % kDepth)] =
          q.level(x[columns.by_coordinate ? k : job.coordinate(k / 16, k % 16)]);

  const unsigned per_slab = columns.chunks / columns.slabs;
  for (unsigned i = thread_index(); i < columns.chunks * kTableSize; i += gridDim.x * kThreads) {
    const unsigned chunk = i / kTableSize, place = i % 16;
    const unsigned first_code = (columns.by_coordinate ? chunk % per_slab : chunk) * columns.chunk_codes;
    const unsigned section = 2 * first_code + i % (kTableSize / 4) / 16 * 4 + i / (kTableSize / 4) % 4;
    unsigned column = kDepth;
    if (section < w.sections && place < w.window)
      column = (columns.by_coordinate ? job.coordinate(section, place) : 16 * section + place) -
               chunk / per_slab * kDepth;
    job.tables[i] = count_bit(min(column, unsigned(kDepth)));
  }
}

// A block takes one ranking of one sample. The arguments say how many groups should reach each threshold.
LIT_SHIFT_KERNEL threshold_kernel(const Lookup job, unsigned by_score, unsigned with_noise) {
  const unsigned ranking = blockIdx.x % job.rankings(), wanted = ranking == kByScore ? by_score : with_noise;
  const Key* keys = job.group_keys + blockIdx.x * job.groups();
  const Key bound = wanted ? bound_of_best(job.groups(), wanted, [=](Index i) { return keys[i]; }) : kNever;
  if (threadIdx.x == 0) job.samples[blockIdx.x / job.rankings()].thresholds[ranking] = bound;
}

LIT_SHIFT_DEVICE std::int32_t score_again(const Lookup& job, const Quantiser& q, const float* x,
                                          unsigned label) {
  const std::uint8_t* codes = job.codes + job.layout.at(label, 0);
  int sum = 0;
  _Pragma("unroll 8") for (unsigned s = 0; s < unsigned(job.windows.sections); ++s) {
    const unsigned winner = codes[s / 2 * CodeLayout::kBlock] >> s % 2 * 4 & 15;
    if (winner < job.windows.window) sum += q.level(x[job.coordinate(s, winner)]);
  }
  return q.score(sum, job.terms.gain[label], job.terms.prior[label]);
}

struct __align__(16) Finalist {
  Key key;
  Candidate candidate;
};

struct ChooseMemory {
  Counters counters;
  unsigned ends[kThreads];  // of each part's share of the classes that are offered
};

// Cuts a pool of `held` back to its `wanted` best. Returns a bound that just those reach.
LIT_SHIFT_DEVICE Key cut_back(Finalist* pool, unsigned held, unsigned wanted) {
  unsigned& size = shared<Counters>().taken;
  const Key bound = bound_of_best(held, wanted, [=](Index i) { return pool[i].key; });
  for (unsigned start = 0; start < held; start += kThreads) {
    const bool holds = start + threadIdx.x < held;
    const Finalist finalist = pool[holds ? start + threadIdx.x : 0];
    __syncthreads();
    if (holds && finalist.key >= bound)
      if (const unsigned slot = atomicAdd(&size, 1u); slot < wanted) pool[slot] = finalist;
  }
  __syncthreads();
  if (threadIdx.x == 0) size = wanted;  // more reach the bound only if ranks repeat
  __syncthreads();
  return bound;
}

// What a block looks for: its sample's `wanted` best classes in one ranking.
struct Search {
  Ranking ranking;
  unsigned wanted;
  Key certain;     // the ranking kWithNoise leaves out classes whose scores reach this, and the forced
  bool uses_lists;  // otherwise it scores all classes again
  Finalist* pool;
  unsigned room;
};

// The pool takes the classes on offer, and is cut back to its best whenever it is nearly full, and at
// the end. Returns how many it then holds: fewer than wanted if too few reach the threshold.
LIT_SHIFT_DEVICE unsigned fill_pool(const Lookup& job, const Sample& sample, const Search& search) {
  const Choice& c = job.choice;
  const Index own = blockIdx.x, index = job.first + own;
  const unsigned* found = job.found + own * job.parts;
  const Index* forced = c.forced + index * c.forced_count;
  const float* x = job.x + index * job.windows.width;
  const bool noisy = search.ranking == kWithNoise;
  auto& memory = shared<ChooseMemory>();
  unsigned& size = memory.counters.taken;

  const unsigned listed = threadIdx.x < job.parts ? found[threadIdx.x] : 0;
  const unsigned tiles = threadIdx.x < job.parts ? (job.tiles - threadIdx.x - 1) / job.parts + 1 : 0;
  const bool again = !search.uses_lists || listed > job.capacity;
  memory.ends[threadIdx.x] = inclusive_sum(again ? tiles * kTileClasses : listed);
  if (threadIdx.x == 0) size = 0;
  __syncthreads();

  const Index scored = memory.ends[kThreads - 1], offers = scored + (noisy ? 0 : c.forced_count);
  Key bound = noisy ? sample.thresholds[kWithNoise] : sample.thresholds[kByScore];
  if (!search.uses_lists) bound = 0;
  unsigned held = 0;
  for (Index first = 0; first < offers; first += kThreads) {
    // The forced classes follow the others. Each stands once, at its first place among them.
    const Index i = first + threadIdx.x, forced_place = i < scored ? c.forced_count : i - scored;
    Candidate offer{~0u, kForcedScore};
    if (i < scored) {
      unsigned part = 0;
      LIT_SHIFT_UNROLL for (int step = kThreads / 2; step; step /= 2) {
        part += memory.ends[part + step - 1] <= i ? step : 0;
      }
      const unsigned place = i - (part ? memory.ends[part - 1] : 0);
      if (!search.uses_lists || found[part] > job.capacity) {
        offer.label = class_in_tile(part + place / kTileClasses * job.parts, place % 4, place / 4 % 8);
        if (offer.label < c.classes) offer.score = score_again(job, sample.quantiser, x, offer.label);
      } else {
        offer = job.lists[(own * job.parts + part) * job.capacity + place];
      }
    } else if (i < offers) {
      if (const Index label = forced[forced_place]; 0 <= label && label < c.classes) offer.label = label;
    }
    Key key = job.key(sample, offer.label, offer.score);
    bool stands = offer.label < c.classes && key < search.certain;
    if (noisy) key = job.with_noise(sample, Sampling::odd_hash(offer.label), key);
    stands &= key >= bound;
    for (Index f = 0; stands && f < forced_place; ++f) stands = forced[f] != offer.label;
    if (stands) search.pool[atomicAdd(&size, 1u)] = {key, offer};
    __syncthreads();
    held = size;
    __syncthreads();
    if (held > (first + kThreads < offers ? search.room - kThreads : search.wanted))
      bound = cut_back(search.pool, held, search.wanted), held = search.wanted;
  }
  return held;
}

LIT_SHIFT_DEVICE Key least_key(const Finalist* pool, unsigned size) {
  Key least = kNever;
  for (unsigned i = threadIdx.x; i < size; i += kThreads) least = min(least, pool[i].key);
  return across_block(least, [](Key a, Key b) { return min(a, b); });
}

// A sample's pool gets its certain classes, and behind them the drawn ones and the next.
LIT_SHIFT_KERNEL choose_kernel(const Lookup job, Finalist* pools, unsigned pool_size) {
  const Choice& c = job.choice;
  const Sample sample = job.samples[blockIdx.x];
  Finalist* pool = pools + Index(blockIdx.x) * pool_size;
  const unsigned certain = c.count == c.classes ? c.count : c.count - job.sampling.count;
  const unsigned finalists = c.count + (certain < c.count);

  unsigned size = 0;
  Key least = kNever;
  for (bool uses_lists = true; size < finalists;) {
    const Ranking ranking = size < certain ? kByScore : kWithNoise;
    const unsigned wanted = (ranking == kByScore ? certain : finalists) - size;
    const Search search{ranking, wanted, least, uses_lists, pool + size, pool_size - size};
    const unsigned held = fill_pool(job, sample, search);
    if (held < wanted && uses_lists) {
      uses_lists = false;
      continue;
    }
    if (job.sampling.count) least = least_key(search.pool, held);
    size += wanted, uses_lists = true;
  }

  const Index first = (job.first + blockIdx.x) * c.count;
  const auto is_active = [=](Index i) { return i < certain || pool[i].key != least; };
  if (threadIdx.x == 0) shared<Counters>().taken = 0;
  __syncthreads();
  write_rising(size, c.count, is_active, [=](Index i) { return pool[i].candidate.label; }, c.active + first);
  if (!job.sampling.count) return;
  __syncthreads();
  for (unsigned i = threadIdx.x; i < size; i += kThreads) {
    if (!is_active(i)) continue;
    const auto [label, score] = pool[i].candidate;
    Index place = first;
    for (unsigned span = c.count; span > 1; span -= span / 2)
      place += c.active[place + span / 2] <= label ? span / 2 : 0;
    job.sampling.probabilities[place] = i < certain ? 1 : job.sampling.probability(score, score_of(least));
  }
}

// How many surveyed groups should reach the threshold. Fewer than `count` classes then reach it only
// if the survey holds five standard deviations more than its share of the best.
Index groups_wanted(Index count, Index stride) {
  const double share = double(count) / stride;
  return std::min<Index>(count, share + 5 * std::sqrt(share) + 6);
}

}  // namespace

void select_by_lookup(const Windows& windows, const CodeLayout& layout, const float* x,
                      const std::uint8_t* codes, Terms terms, const Choice& choice,
                      const Sampling& sampling) {
  if (choice.batch == 0) return;
  if (reinterpret_cast<std::uintptr_t>(codes) % 4) fail("codes must be aligned to 4 bytes");
  Lookup job{windows, layout, Columns::of(windows), x, codes, terms, choice, sampling};
  job.reciprocal = (choice.multiplier << 32) / choice.classes;
  job.tiles = 2 * layout.blocks();
  job.stride = 32;
  // However many of the best noisy keys are of certain classes, `most` hold the drawn and the next.
  const Index most = choice.count + (sampling.count > 0);
  while (job.stride > 1 && job.groups() < 4 * groups_wanted(most, job.stride)) job.stride /= 2;
  const Index by_score = groups_wanted(choice.count - sampling.count, job.stride);
  const Index with_noise = sampling.count ? groups_wanted(most, job.stride) : 0;
  const Index wanted = by_score + with_noise, sample_keys = job.rankings() * job.groups();
  const bool surveys = groups_wanted(most, job.stride) <= job.groups();

  // Lists have room for twice what passes if a group's classes, and their neighbours, score alike.
  const Index listed = std::min<Index>(2 * kGroup * wanted * job.stride, kTileClasses * job.tiles);
  const Index most_parts = std::min<Index>({limits().multiprocessors, kThreads, job.tiles});
  const Index pool_size = 2 * most + 8 * kThreads;
  const Index sample_bytes = sizeof(Key) * sample_keys + sizeof(Candidate) * listed +
                             sizeof(Finalist) * pool_size + job.columns.slabs * kDepth;
  Index piece = std::min(ceil_div(kMostScratch, sample_bytes), choice.batch);
  if (kBlockSamples < piece && piece < choice.batch) piece -= piece % kBlockSamples;
  job.parts = std::clamp<Index>(limits().multiprocessors / ceil_div(piece, kBlockSamples), 1, most_parts);
  job.capacity = ceil_div(listed, job.parts) + 2 * kTileClasses;
  job.batch = piece;

  const Scratch<Sample> samples(piece);
  const Scratch<std::uint8_t> levels(job.columns.slabs * job.slab_bytes());
  const Scratch<unsigned> tables(job.columns.chunks * kTableSize);
  const Scratch<Key> group_keys(piece * sample_keys);
  const Scratch<Candidate> lists(piece * job.parts * job.capacity);
  const Scratch<unsigned> found(piece * job.parts);
  const Scratch<Finalist> pools(piece * pool_size);
  job.samples = samples.at(), job.levels = levels.at(), job.tables = tables.at();
  job.group_keys = group_keys.at(), job.lists = lists.at(), job.found = found.at();
  auto scan = sampling.count ? scan_kernel<false, true, true> : scan_kernel<false, true>;
  if (job.columns.chunks > 1) scan = scan_kernel<false, false>;
  for (job.first = 0; job.first < choice.batch; job.first += piece) {
    job.batch = std::min(piece, choice.batch - job.first);
    const Index blocks = ceil_div(job.batch, kBlockSamples) * job.parts;
    launch(quantise_kernel, job.batch, kReduceBytes, job);
    if (surveys) {
      launch(scan_kernel<true, false>, blocks, sizeof(ScanMemory), job);
      launch(threshold_kernel, job.batch * job.rankings(), sizeof(Counters), job, by_score, with_noise);
    }
    launch(scan, blocks, sizeof(ScanMemory), job);
    launch(choose_kernel, job.batch, sizeof(ChooseMemory), job, pools.at(), pool_size);
  }
}

}  // namespace lit_shift::cuda
