// Scores every class for a few samples at a time, and hands them to a `Chooser`. The scores are
// never stored.
#include "chooser.h"
#include "kernels.h"

namespace lit_shift::cpu {
namespace {

// So many classes are offered between two looks at the lists' sizes.
constexpr Index kStretch = 4 * CodeLayout::kBlock;

// The look-up tables of up to kScanSamples samples.
class LookupTile {
 public:
  LookupTile(const Windows& windows, const CodeLayout& layout, const std::uint8_t* codes,
             Terms terms, bool sampling)
      : windows_(windows),
        levels_(windows.width + 16),
        tables_(table_bytes(windows)),
        scan_{layout, codes, terms, sampling, 0, 0, 0, tables_.at(), quantisers_, nullptr} {
    std::fill_n(tables_.at(), table_bytes(windows), 0);
  }

  void load(const float* x, Index samples) {
    scan_.samples = samples;
    const Windows w = windows_;
    const std::uint8_t* levels = levels_.at();
    for (Index i = 0; i < samples; ++i) {
      quantisers_[i] = micro().wta.quantise(x + i * w.width, w.width, scan_.sampling, levels_.at());
      Index sum = 0;
      for (Index s = 0; s < w.sections; ++s) {
        std::uint8_t* table = tables_.at(table_offset(i, s));
        for (Index e = 0; e < w.window; ++e) sum += table[e] = levels[w.coordinates[s * w.window + e]];
      }
      quantisers_[i].chance = sum / w.window;
    }
  }

  void score(Index first_block, Index last_block, Chooser& chooser) const {
    Scan part = scan_;
    part.lists = chooser.lists;
    for (part.first = first_block; part.first < last_block; part.first = part.last) {
      part.last = std::min(part.first + kStretch / CodeLayout::kBlock, last_block);
      micro().wta.scan(part);
      chooser.narrow_full_lists();
    }
  }

 private:
  static Index table_bytes(const Windows& w) { return table_offset(0, ceil_div(w.sections, 4) * 4); }

  Windows windows_;
  Scratch<std::uint8_t> levels_, tables_;
  Quantiser quantisers_[kScanSamples];
  Scan scan_;
};

}  // namespace

void select_by_lookup(const Windows& windows, const CodeLayout& layout, const float* x,
                      const std::uint8_t* codes, Terms terms, const Choice& choice,
                      const Sampling& sampling) {
  if (choice.batch <= kScanSamples) {  // too few samples to share out, so the threads share the classes
    LookupTile tile(windows, layout, codes, terms, sampling.count);
    tile.load(x, choice.batch);
    std::vector<std::unique_ptr<Chooser>> choosers(worker_count(layout.blocks()));
    parallel(layout.blocks(), [&](Index worker, Index begin, Index end) {
      choosers[worker] = std::make_unique<Chooser>(choice, sampling, choice.batch);
      choosers[worker]->start(0, choice.batch);
      tile.score(begin, end, *choosers[worker]);
      choosers[worker]->narrow_all_lists();
    });
    for (std::size_t worker = 1; worker < choosers.size(); ++worker)
      choosers[0]->extend(*choosers[worker]);
    for (Index i = 0; i < choice.batch; ++i) choosers[0]->choose(i);
    return;
  }
  parallel(choice.batch, [&](Index, Index begin, Index end) {
    LookupTile tile(windows, layout, codes, terms, sampling.count);
    Chooser chooser(choice, sampling, kScanSamples);
    for (Index first = begin; first < end; first += kScanSamples) {
      const Index samples = std::min(kScanSamples, end - first);
      tile.load(x + first * windows.width, samples);
      chooser.start(first, samples);
      tile.score(0, layout.blocks(), chooser);
      for (Index i = 0; i < samples; ++i) chooser.choose(i);
    }
  });
}

// A class gets a vote from each table in which it shares the sample's bucket.
void select_by_votes(const CodeLayout& layout, const std::int16_t* keys, const Tables& tables,
                     const Choice& choice) {
  const std::uint32_t classes = tables.classes;
  parallel(choice.batch, [&](Index, Index begin, Index end) {
    Scratch<std::int32_t> votes(classes + 64);
    Chooser chooser(choice, {}, 1);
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
      chooser.start(sample, 1);
      for (Index first = 0; first < classes; first += kStretch) {
        micro().wta.offer(votes.at(), first, std::min<Index>(first + kStretch, classes),
                          chooser.lists[0]);
        chooser.narrow_full_lists();
      }
      chooser.choose(0);
    }
  });
}

}  // namespace lit_shift::cpu
