// The hashed head's micro-kernels, a part of the `MicroKernels` table.
#pragma once

#include "../../search_shapes.h"

namespace lit_shift::cpu {

constexpr Index kHashRows = 16;
constexpr Index kScanSamples = 16;  // share a pass over the codes
constexpr std::uint8_t kNoWinner = 255;
constexpr std::int32_t kNoScore = INT32_MIN;

// out[s][r] = the first largest place of rows[r] - centre in window s. NaN never wins. With
// `abstain`, a window of equal values gives kNoWinner.
struct ArgmaxArgs {
  HashWindows windows;
  const float* const* rows;  // [kHashRows]
  const float* centre;       // may be null
  bool abstain;
  float* scratch;  // [width + 16, kHashRows], on a cache line
  std::uint8_t* out;
  double* squares;  // if not null: [kHashRows], the sum of each row's squared values
};

// The classes seen so far whose score reaches `min_score` or, under sampling, whose key reaches
// `min_key`; in ascending order.
struct Shortlist {
  std::int32_t *classes, *scores;  // each has room for all classes and 64 more
  Index size;
  std::int32_t min_score, min_key;
  std::uint32_t hash;  // Sampling::sample_hash
  std::int32_t noise_cap;
};

// Where a sample's look-up table for a section lies: its 16 levels. Those of four sections share a cache line.
constexpr Index lut_offset(Index sample, Index section, Index samples = kScanSamples) {
  return ((section >> 2) * samples + sample) * 64 + (section & 3) * 16;
}

using BlockSums = std::int32_t (*)[CodeLayout::kBlock];  // for each sample

// Scores the classes of the blocks [first, last), and appends to lists[s] those that reach its thresholds.
// A score is Quantizer::score of the sum over the sections of the sample's level at the class's winner.
struct ScanArgs {
  CodeLayout layout;
  const std::uint8_t* codes;
  ScoreTerms terms;
  bool sampling;
  Index samples, first, last;
  const std::uint8_t* luts;  // on a cache line, and zero where there is no level
  const Quantizer* quantizers;
  Shortlist* lists;
};

// bound = (the sum of a class's levels, less those of 0) * step * gain + margin * deviation + along * anchor + bias
struct QueryTerms {
  float step, margin, along;
};

// Writes those bounds of the blocks [first, last), as [samples, pitch]. NaN becomes infinity.
struct BoundArgs {
  RowCodes rows;
  const float* bias;  // may be null
  Index samples, first, last;
  const std::uint8_t* luts;  // from `query_luts`
  const QueryTerms* terms;
  float* out;
  Index pitch;
};

// sum_i factors[i] * rows[i], over `width` columns
struct WeightedSum {
  const float* const* rows;
  const float* factors;
  Index count, width;
};

struct WtaKernels {
  void (*window_argmax)(const ArgmaxArgs&);
  // `levels` has room for 16 more.
  Quantizer (*quantize)(const float* x, Index n, bool absolute, std::uint8_t* levels);
  void (*scan)(const ScanArgs&);
  // Appends those of the classes [first, last) that reach the list's threshold. Like the arrays below,
  // `scores` has room for 64 more.
  void (*add_candidates)(const std::int32_t* scores, Index first, Index last, Shortlist&);
  // Raises the thresholds to about those of so many best scores and keys. `keys` is a workspace.
  void (*prune)(Shortlist&, Index best_scores, Index best_keys, std::int32_t* keys);
  void (*sampling_keys)(const Shortlist&, std::int32_t* keys);
  // A threshold that from `wanted` to `wanted + slack` values reach, or else the wanted-th highest.
  std::int32_t (*topk_threshold)(std::int32_t* values, Index size, Index wanted, Index slack);

  // out[i] = w . rows[i]. The row `next` is fetched meanwhile.
  void (*dots)(const float* w, const float* next, const float* const* rows, Index count,
               Index width, float* out);
  void (*weighted_sum)(const WeightedSum&, float* out);         // of rows that are in the cache
  void (*gather_weighted_sum)(const WeightedSum&, float* out);  // of rows that are scattered over memory
  // A step of SGD on one row, whose gradient is the weighted sum. `m` may be null. The rows that start
  // `next` floats further on are fetched meanwhile.
  void (*sgd_step)(const WeightedSum&, SgdOptions, SgdDrift, float* w, float* m, Index next);
  // Likewise of AdamW.
  void (*adamw_step)(const WeightedSum&, const AdamWRow&, float* w, float* m, float* v, Index next);

  // The tables of one of so many samples: each pair of coordinates' products with `kCodeValues`, times `per_level`,
  // about kZeroLevel. `luts` has room for kScanSamples.
  void (*query_luts)(const float* query, Index width, float per_level, Index sample, Index samples, std::uint8_t* luts);
  void (*upper_bounds)(const BoundArgs&);
  // Of each block of classes.
  void (*block_maxima)(const float* values, Index blocks, float* out);
  // Bit i is set where value i of the block reaches the threshold.
  std::uint64_t (*reaching)(const float* block, float threshold);
  // out[i] = x . row classes[i], over that row's norm if the rows are unit vectors.
  void (*scattered_dots)(const float* x, const ExactRows&, const std::int32_t* classes, Index count, float* out);
};

}  // namespace lit_shift::cpu
