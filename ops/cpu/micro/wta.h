// The hashed head's micro-kernels, a part of the `Micro` table.
#pragma once

#include "../../wta_shapes.h"

namespace lit_shift::cpu {

constexpr Index kHashRows = 16;
constexpr Index kScanSamples = 16;  // share a pass over the codes
constexpr std::uint8_t kNoWinner = 255;
constexpr std::int32_t kNoScore = INT32_MIN;

// out[s][r] = the first largest place of rows[r] - centre in window s. NaN never wins. With
// `abstain`, a window of equal values gives kNoWinner.
struct Contest {
  Windows windows;
  const float* const* rows;  // [kHashRows]
  const float* centre;       // may be null
  bool abstain;
  float* scratch;  // [width + 16, kHashRows], on a cache line
  std::uint8_t* out;
  double* squares;  // if not null: [kHashRows], the sum of each row's squared values
};

// The classes offered so far whose score reaches `least_score` or, under sampling, whose key reaches
// `least_key`; in rising order.
struct Shortlist {
  std::int32_t *classes, *scores;  // each has room for all classes and 64 more
  Index size;
  std::int32_t least_score, least_key;
  std::uint32_t hash;  // Sampling::sample_hash
  std::int32_t lucky;
};

// Where a sample's 16 levels for a section lie. Those of four sections share a cache line.
constexpr Index table_offset(Index sample, Index section) {
  return ((section >> 2) * kScanSamples + sample) * 64 + (section & 3) * 16;
}

using BlockSums = std::int32_t (*)[CodeLayout::kBlock];  // for each sample

// Offers to lists[s] each class of the blocks [first, last). Its score is Quantiser::score of the sum
// over the sections of the sample's level at the class's winner.
struct Scan {
  CodeLayout layout;
  const std::uint8_t* codes;
  Terms terms;
  bool sampling;
  Index samples, first, last;
  const std::uint8_t* tables;  // on a cache line, and zero where there is no level
  const Quantiser* quantisers;
  Shortlist* lists;
};

// sum_i factors[i] * rows[i], over `width` columns
struct Blend {
  const float* const* rows;
  const float* factors;
  Index count, width;
};

struct WtaMicro {
  void (*winners)(const Contest&);
  // `levels` has room for 16 more.
  Quantiser (*quantise)(const float* x, Index n, bool absolute, std::uint8_t* levels);
  void (*scan)(const Scan&);
  // Offers the classes [first, last). Like the arrays below, `scores` has room for 64 more.
  void (*offer)(const std::int32_t* scores, Index first, Index last, Shortlist&);
  // Raises the bounds to about those of so many best scores and keys. `keys` is a workspace.
  void (*narrow)(Shortlist&, Index best_scores, Index best_keys, std::int32_t* keys);
  void (*sampling_keys)(const Shortlist&, std::int32_t* keys);
  // A bound that from `wanted` to `wanted + slack` values reach, or else the wanted-th highest.
  std::int32_t (*bound_of_best)(std::int32_t* values, Index size, Index wanted, Index slack);

  // out[i] = w . rows[i]. The row `next` is fetched meanwhile.
  void (*dots)(const float* w, const float* next, const float* const* rows, Index count,
               Index width, float* out);
  void (*blend)(const Blend&, float* out);         // of rows that are in the cache
  void (*gather_blend)(const Blend&, float* out);  // of rows that are scattered over memory
  // A step of SGD on one row, whose gradient is the blend. `m` may be null. The rows that start
  // `next` floats further on are fetched meanwhile.
  void (*descend)(const Blend&, Descent, float* w, float* m, Index next);
  // Likewise of AdamW.
  void (*adamw)(const Blend&, const AdamRow&, float* w, float* m, float* v, Index next);
  // out[i] = x . rows[classes[i]], for rows of `width` bytes.
  void (*byte_dots)(const float* x, const std::int8_t* rows, const Index* classes, Index count,
                    Index width, float* out);
};

}  // namespace lit_shift::cpu
