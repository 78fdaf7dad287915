// Selects each sample's active classes, by look-up scores (micro/scan.h) or by votes; see `Selection`.
//
// x is [batch, width], and `CodeLayout` and `HashTables` have the layouts of the index. Look-up scores
// are never stored: up to 16 samples share each pass over the codes, which are far larger than their
// look-up tables, and a `Selector` keeps only the candidates. Votes are counted for one sample at a time.
#include "selector.h"
#include "kernels.h"

namespace lit_shift::cpu {
namespace {

// So many classes are scored between two looks at the lists' sizes.
constexpr Index kClassesPerPrune = 4 * CodeLayout::kBlock;

// The look-up tables of up to kScanSamples samples.
class LookupTile {
 public:
  LookupTile(const HashWindows& windows, const CodeLayout& layout, const std::uint8_t* codes,
             ScoreTerms terms, bool sampling)
      : windows_(windows),
        levels_(windows.width + 16),
        luts_(lut_bytes(windows)),
        scan_{layout, codes, terms, sampling, 0, 0, 0, luts_.at(), quantizers_, nullptr} {
    std::fill_n(luts_.at(), lut_bytes(windows), 0);
  }

  void load(const float* x, Index samples) {
    scan_.samples = samples;
    const HashWindows w = windows_;
    const std::uint8_t* levels = levels_.at();
    for (Index i = 0; i < samples; ++i) {
      quantizers_[i] = micro().wta.quantize(x + i * w.width, w.width, scan_.sampling, levels_.at());
      Index sum = 0;
      for (Index s = 0; s < w.sections; ++s) {
        std::uint8_t* lut = luts_.at(lut_offset(i, s));
        for (Index e = 0; e < w.window; ++e) sum += lut[e] = levels[w.coordinates[s * w.window + e]];
      }
      quantizers_[i].expected_sum = sum / w.window;
    }
  }

  void score(Index first_block, Index last_block, Selector& selector) const {
    ScanArgs part = scan_;
    part.lists = selector.lists;
    for (part.first = first_block; part.first < last_block; part.first = part.last) {
      part.last = std::min(part.first + kClassesPerPrune / CodeLayout::kBlock, last_block);
      micro().wta.scan(part);
      selector.prune_full_lists();
    }
  }

 private:
  static Index lut_bytes(const HashWindows& w) { return lut_offset(0, round_up(w.sections, 4)); }

  HashWindows windows_;
  Workspace<std::uint8_t> levels_, luts_;
  Quantizer quantizers_[kScanSamples];
  ScanArgs scan_;
};

}  // namespace

void select_by_lookup(const HashWindows& windows, const CodeLayout& layout, const float* x,
                      const std::uint8_t* codes, ScoreTerms terms, const Selection& selection,
                      const Sampling& sampling) {
  if (selection.batch <= kScanSamples) {  // too few samples to share out, so the threads share the classes
    LookupTile tile(windows, layout, codes, terms, sampling.num_sampled);
    tile.load(x, selection.batch);
    std::vector<std::unique_ptr<Selector>> selectors(worker_count(layout.blocks()));
    parallel(layout.blocks(), [&](Index worker, Index begin, Index end) {
      selectors[worker] = std::make_unique<Selector>(selection, sampling, selection.batch);
      selectors[worker]->start(0, selection.batch);
      tile.score(begin, end, *selectors[worker]);
      selectors[worker]->prune_all_lists();
    });
    for (std::size_t worker = 1; worker < selectors.size(); ++worker)
      selectors[0]->extend(*selectors[worker]);
    for (Index i = 0; i < selection.batch; ++i) selectors[0]->select(i);
    return;
  }
  parallel(selection.batch, [&](Index, Index begin, Index end) {
    LookupTile tile(windows, layout, codes, terms, sampling.num_sampled);
    Selector selector(selection, sampling, kScanSamples);
    for (Index first = begin; first < end; first += kScanSamples) {
      const Index samples = std::min(kScanSamples, end - first);
      tile.load(x + first * windows.width, samples);
      selector.start(first, samples);
      tile.score(0, layout.blocks(), selector);
      for (Index i = 0; i < samples; ++i) selector.select(i);
    }
  });
}

// A class gets a vote from each table in which it shares the sample's bucket.
void select_by_votes(const CodeLayout& layout, const std::int16_t* keys, const HashTables& tables,
                     const Selection& selection) {
  const std::uint32_t classes = tables.classes;
  parallel(selection.batch, [&](Index, Index begin, Index end) {
    Workspace<std::int32_t> votes(classes + 64);
    Selector selector(selection, {}, 1);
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
      selector.start(sample, 1);
      for (Index first = 0; first < classes; first += kClassesPerPrune) {
        micro().wta.add_candidates(votes.at(), first, std::min<Index>(first + kClassesPerPrune, classes),
                                   selector.lists[0]);
        selector.prune_full_lists();
      }
      selector.select(0);
    }
  });
}

}  // namespace lit_shift::cpu
