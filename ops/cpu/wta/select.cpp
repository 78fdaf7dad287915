// Scores every class for a few samples at a time, and keeps each sample's best; see `Choice`.
// The scores of a whole batch never exist at once.
#include "../micro/micro.h"
#include "../runtime.h"
#include "kernels.h"

namespace lit_shift::cpu {
namespace {

// Samples that share a pass over the codes.
constexpr Index kTile = 8;

Index padded(Index classes) { return ceil_div(classes, CodeLayout::kBlock) * CodeLayout::kBlock; }

class Chooser {
 public:
  explicit Chooser(const Choice& choice)
      : choice_(choice), size_(padded(choice.classes)), room_(2 * (size_ + 64)) {}

  void choose(Index sample, std::int32_t* scores) {
    const Choice& c = choice_;
    std::fill(scores + c.classes, scores + size_, INT32_MIN);
    for (Index f = 0; f < c.forced_count; ++f)
      if (const Index n = c.forced[sample * c.forced_count + f]; 0 <= n && n < c.classes)
        scores[n] = kForcedScore;
    Shortlist list{room_.at(), room_.at(size_ + 64), 0, 0};
    micro().wta.shortlist(scores, size_, c.count, list);

    // The places left by the better classes go to the tied ones of lowest rank.
    Index left = c.count;
    ranks_.clear();
    for (Index i = 0; i < list.size; ++i) {
      left -= list.scores[i] > list.threshold;
      if (list.scores[i] == list.threshold)
        ranks_.push_back({c.rank(sample, list.classes[i]), i});
    }
    std::nth_element(ranks_.begin(), ranks_.begin() + left - 1, ranks_.end());
    for (Index i = 0; i < left; ++i) list.scores[ranks_[i].second] = INT32_MAX;

    Index* active = c.active + sample * c.count;
    for (Index i = 0, taken = 0; taken < c.count; ++i) {
      active[taken] = list.classes[i];
      taken += list.scores[i] > list.threshold;
    }
  }

 private:
  const Choice& choice_;
  Index size_;
  Scratch<std::int32_t> room_;
  std::vector<std::pair<std::int32_t, std::int32_t>> ranks_;
};

// The look-up tables and the scores of up to `capacity` samples.
class LookupTile {
 public:
  LookupTile(const Windows& windows, const CodeLayout& layout, const std::uint8_t* codes,
             Terms terms, Index capacity)
      : windows_(windows),
        levels_(windows.width + 16),
        tables_(capacity * layout.per_row * 32),
        scores_(capacity * padded(layout.rows)),
        scan_{layout, codes, terms, 0, 0, 0, tables_.data(), quantisers_, scores_.at()} {}

  void load(const float* x, Index samples) {
    scan_.samples = samples;
    const Windows w = windows_;
    const std::uint8_t* levels = levels_.at();
    for (Index i = 0; i < samples; ++i) {
      quantisers_[i] = micro().wta.quantise(x + i * w.width, w.width, levels_.at());
      std::uint8_t* table = tables_.data() + i * scan_.layout.per_row * 32;
      Index sum = 0;
      for (Index s = 0; s < w.sections; ++s)
        for (Index e = 0; e < w.window; ++e)
          sum += table[s * 16 + e] = levels[w.coordinates[s * w.window + e]];
      quantisers_[i].chance = sum / w.window;
    }
  }

  void score(Index first_block, Index last_block) const {
    Scan part = scan_;
    part.first = first_block, part.last = last_block;
    micro().wta.scan(part);
  }

  std::int32_t* scores(Index sample) const { return scores_.at(sample * padded(scan_.layout.rows)); }

 private:
  Windows windows_;
  Scratch<std::uint8_t> levels_;
  std::vector<std::uint8_t> tables_;
  Scratch<std::int32_t> scores_;
  Quantiser quantisers_[kTile];
  Scan scan_;
};

}  // namespace

void select_by_lookup(const Windows& windows, const CodeLayout& layout, const float* x,
                      const std::uint8_t* codes, Terms terms, const Choice& choice) {
  if (choice.batch <= kTile) {  // too few samples to share out, so the threads share the classes
    LookupTile tile(windows, layout, codes, terms, choice.batch);
    tile.load(x, choice.batch);
    parallel(layout.blocks(), [&](Index, Index begin, Index end) { tile.score(begin, end); });
    parallel(choice.batch, [&](Index, Index begin, Index end) {
      Chooser chooser(choice);
      for (Index i = begin; i < end; ++i) chooser.choose(i, tile.scores(i));
    });
    return;
  }
  parallel(choice.batch, [&](Index, Index begin, Index end) {
    LookupTile tile(windows, layout, codes, terms, kTile);
    Chooser chooser(choice);
    for (Index first = begin; first < end; first += kTile) {
      const Index samples = std::min(kTile, end - first);
      tile.load(x + first * windows.width, samples);
      tile.score(0, layout.blocks());
      for (Index i = 0; i < samples; ++i) chooser.choose(first + i, tile.scores(i));
    }
  });
}

// A class gets a vote from each table in which it shares the sample's bucket.
void select_by_votes(const CodeLayout& layout, const std::int16_t* keys, const Tables& tables,
                     const Choice& choice) {
  const std::uint32_t classes = tables.classes;
  parallel(choice.batch, [&](Index, Index begin, Index end) {
    Scratch<std::int32_t> votes(padded(classes));
    Chooser chooser(choice);
    std::vector<std::pair<const std::int32_t*, const std::int32_t*>> buckets;
    for (Index sample = begin; sample < end; ++sample) {
      // Finding all buckets first lets their cache misses overlap.
      buckets.clear();
      for (Index h = 0; h < tables.hashes; ++h) {
        const Index key = keys[layout.at(sample, h)];
        if (key < 0 || key >= tables.buckets) continue;
        const auto edge = [&](Index bucket) {
          const std::uint32_t start = tables.starts[h * (tables.buckets + 1) + bucket];
          return tables.members + h * classes + std::min(start, classes);
        };
        buckets.push_back({edge(key), edge(key + 1)});
        __builtin_prefetch(buckets.back().first);
      }
      std::fill_n(votes.at(), classes, 0);
      for (const auto& [first, last] : buckets)
        for (const std::int32_t* member = first; member < last; ++member)
          if (std::uint32_t(*member) < classes) ++*votes.at(*member);
      chooser.choose(sample, votes.at());
    }
  });
}

}  // namespace lit_shift::cpu
