// Look-up scoring and selection; see `Quantiser` and `Choice`. A batch's scores are never stored.
//
// 1. Each sample is quantised into tables, which interleave eight samples' levels.
// 2. A thread scores a group of 32 classes for those eight, four classes at a time. One 8-byte load
//    from shared memory is eight look-ups, and sums stay packed in 16 bits. It keeps only the
//    group's best key for each sample.
// 3. A sample's best classes all lie in its best groups. A block finds those, scores their classes
//    again, and picks among them.
#include "best.cuh"

namespace lit_shift::cuda {
namespace {

constexpr int kSamples = 8, kRounds = 8, kGroup = 4 * kRounds;
// The codes whose tables are in shared memory at once. Their sums fit in 16 bits.
constexpr int kSpan = 128;

struct __align__(8) Levels {
  unsigned words[kSamples / 4];
};

struct Lookup {
  CodeLayout layout;
  const std::uint8_t* codes;
  Terms terms;
  Choice choice;
  Index first, samples;  // this piece of the batch
  Levels* tables;        // [samples / kSamples, per_row, 2, 16]
  Quantiser* quantisers;
  Key* group_keys;  // [samples, groups]

  // A group is one 32-bit lane of the codes of kRounds blocks in a row.
  constexpr Index groups() const { return ceil_div(layout.blocks(), kRounds) * 16; }
  constexpr Index member(Index group, int i) const {
    return (group / 16 * kRounds + i / 4) * CodeLayout::kBlock + i % 4 * 16 + group % 16;
  }
  LIT_SHIFT_DEVICE int score(Index sample, Index n, int sum) const {
    return quantisers[sample].score(sum, terms.gain[n], terms.prior[n]);
  }
  LIT_SHIFT_DEVICE std::uint8_t& level(Index sample, Index entry) const {
    Levels& all = tables[sample / kSamples * layout.per_row * 32 + entry];
    return reinterpret_cast<std::uint8_t*>(&all)[sample % kSamples];
  }
};

LIT_SHIFT_KERNEL quantise_kernel(const Lookup job, const Windows w, const float* x) {
  const Index sample = blockIdx.x;
  x += (job.first + sample) * w.width;
  double sum = 0, distance = 0;
  float least = x[0], most = x[0];
  for (Index i = threadIdx.x; i < w.width; i += kThreads)
    sum += x[i], least = fminf(least, x[i]), most = fmaxf(most, x[i]);
  const float mean = across_block(sum) / w.width;
  for (Index i = threadIdx.x; i < w.width; i += kThreads) distance += fabsf(x[i] - mean);
  const float deviation = across_block(distance) / w.width;
  least = across_block(least, [](float a, float b) { return fminf(a, b); });
  most = across_block(most, [](float a, float b) { return fmaxf(a, b); });

  Quantiser q = Quantiser::fit(least, most, mean, deviation);
  int levels = 0;
  for (int i = threadIdx.x; i < w.sections * w.window; i += kThreads) {
    const unsigned place = min(unsigned(w.coordinates[i]), unsigned(w.width - 1));
    levels += job.level(sample, i / int(w.window) * 16 + i % int(w.window)) = q.level(x[place]);
  }
  q.chance = across_block(levels) / w.window;
  if (threadIdx.x == 0) job.quantisers[sample] = q;
}

LIT_SHIFT_KERNEL scan_kernel(const Lookup job) {
  // Neighbouring blocks take the same classes, and so find their codes in L2.
  const unsigned tiles = ceil_div(job.samples, kSamples), classes = job.choice.classes;
  const Index first_sample = blockIdx.x % tiles * kSamples;
  const Index group = Index(blockIdx.x / tiles) * kThreads + threadIdx.x;
  const int per_row = job.layout.per_row;
  Levels* tables = &shared<Levels>();
  Key best[kSamples] = {};

  for (int round = 0; round < kRounds; ++round) {
    const Index first_class = job.member(group, 4 * round);
    std::int32_t totals[4][kSamples] = {};
    for (int first = 0; first < per_row; first += kSpan) {
      const int count = min(per_row - first, kSpan);
      if (round == 0 || per_row > kSpan) {
        __syncthreads();
        const Levels* from = job.tables + (first_sample / kSamples * per_row + first) * 32;
        for (int i = threadIdx.x; i < count * 32; i += kThreads) tables[i] = from[i];
        __syncthreads();
      }
      if (first_class >= classes) continue;
      const auto* codes = reinterpret_cast<const unsigned*>(job.codes + job.layout.at(first_class, first));
      // `all` adds whole words, and `odd` their odd bytes; the even bytes' sums follow from both.
      unsigned all[4][2] = {}, odd[4][2] = {};
      _Pragma("unroll 2") for (int c = 0; c < count; ++c) {
        const unsigned four = codes[c * 16];
        LIT_SHIFT_UNROLL for (int t = 0; t < 4; ++t) {
          const Levels low = tables[c * 32 + (four >> 8 * t & 15)];
          const Levels high = tables[c * 32 + 16 + (four >> (8 * t + 4) & 15)];
          LIT_SHIFT_UNROLL for (int i = 0; i < 2; ++i) {
            const unsigned found = low.words[i] + high.words[i];
            all[t][i] += found, odd[t][i] += __byte_perm(found, 0, 0x4341);
          }
        }
      }
      LIT_SHIFT_UNROLL for (int t = 0; t < 4; ++t) {
        LIT_SHIFT_UNROLL for (int s = 0; s < kSamples; ++s) {
          const unsigned sums = s % 2 ? odd[t][s / 4] : all[t][s / 4] - (odd[t][s / 4] << 8);
          totals[t][s] += s % 4 < 2 ? sums & 0xffff : sums >> 16;
        }
      }
    }
    LIT_SHIFT_UNROLL for (int t = 0; t < 4; ++t) {
      const Index n = first_class + 16 * t;
      if (n >= classes) break;
      unsigned rank = job.choice.rank(job.first + first_sample, n);
      LIT_SHIFT_UNROLL for (int s = 0; s < kSamples; ++s) {
        best[s] = max(best[s], key_of(job.score(first_sample + s, n, totals[t][s]), rank));
        rank += job.choice.turn, rank -= rank >= classes ? classes : 0;
      }
    }
  }
  LIT_SHIFT_UNROLL for (int s = 0; s < kSamples; ++s) {
    if (group < job.groups() && first_sample + s < job.samples)
      job.group_keys[(first_sample + s) * job.groups() + group] = best[s];
  }
}

// `kept` groups are searched. The candidates are their classes, and then the forced ones.
LIT_SHIFT_KERNEL choose_kernel(const Lookup job, Index kept, std::int32_t* groups, Key* keys) {
  const Choice& c = job.choice;
  const Index own = blockIdx.x, sample = job.first + own, size = kept * kGroup + c.forced_count;
  groups += own * kept, keys += own * size;
  const Key* group_keys = job.group_keys + own * job.groups();
  take_best(
      job.groups(), kept, [&](Index g) { return group_keys[g]; },
      [&](unsigned slot, Index g) { groups[slot] = g; });

  const Index* forced = c.forced + sample * c.forced_count;
  const auto candidate = [&](Index i) {
    return i < kept * kGroup ? job.member(groups[i / kGroup], i % kGroup) : forced[i - kept * kGroup];
  };
  for (Index i = threadIdx.x; i < size; i += kThreads) {
    const Index n = candidate(i), own_place = i - kept * kGroup;
    // A forced class stands once, at its first place among the forced.
    bool stands = 0 <= n && n < c.classes;
    for (Index f = 0; f < (own_place < 0 ? c.forced_count : own_place); ++f) stands &= forced[f] != n;
    std::int32_t score = kForcedScore;
    if (stands && own_place < 0) {
      int sum = 0;
      const std::uint8_t* codes = job.codes + job.layout.at(n, 0);
      for (Index code = 0; code < job.layout.per_row; ++code) {
        const int pair = codes[code * CodeLayout::kBlock];
        sum += job.level(own, code * 32 + pair % 16) + job.level(own, code * 32 + 16 + pair / 16);
      }
      score = job.score(own, n, sum);
    }
    keys[i] = stands ? key_of(score, c.rank(sample, n)) : 0;
  }
  take_best(
      size, c.count, [&](Index i) { return keys[i]; },
      [&](unsigned slot, Index i) { c.active[sample * c.count + slot] = candidate(i); });
}

}  // namespace

void select_by_lookup(const Windows& windows, const CodeLayout& layout, const float* x,
                      const std::uint8_t* codes, Terms terms, const Choice& choice) {
  Lookup job{layout, codes, terms, choice};
  // Only the last 16 groups can be empty.
  const Index last = (job.groups() / 16 - 1) * kRounds * CodeLayout::kBlock;
  const Index filled = job.groups() - 16 + std::min<Index>(choice.classes - last, 16);
  const Index kept = std::min(choice.count, filled), candidates = kept * kGroup + choice.forced_count;
  const Index sample_bytes = sizeof(Key) * (job.groups() + candidates) + 32 * layout.per_row;
  const Index tiles = ceil_div(std::min(ceil_div(kMostScratch, sample_bytes), choice.batch), kSamples);
  const Index piece = tiles * kSamples;

  const Scratch<Levels> tables(tiles * layout.per_row * 32);
  const Scratch<Quantiser> quantisers(piece);
  const Scratch<Key> group_keys(piece * job.groups()), keys(piece * candidates);
  const Scratch<std::int32_t> groups(piece * kept);
  job.tables = tables.at(), job.quantisers = quantisers.at(), job.group_keys = group_keys.at();
  zero(tables.at(), tiles * layout.per_row * 32);
  zero(quantisers.at(), piece);
  for (job.first = 0; job.first < choice.batch; job.first += piece) {
    job.samples = std::min(piece, choice.batch - job.first);
    launch(quantise_kernel, job.samples, kReduceBytes, job, windows, x);
    launch(scan_kernel, ceil_div(job.samples, kSamples) * ceil_div(job.groups(), kThreads),
           std::min<Index>(layout.per_row, kSpan) * 32 * sizeof(Levels), job);
    launch(choose_kernel, job.samples, sizeof(Counters), job, kept, groups.at(), keys.at());
  }
}

}  // namespace lit_shift::cuda
