// The hashed head's micro-kernels, a part of the `Micro` table.
#pragma once

#include "../../wta_shapes.h"

namespace lit_shift::cpu {

constexpr Index kHashRows = 16;
constexpr std::uint8_t kNoWinner = 255;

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

// scores[s][n] = Quantiser::score of the sum over n's codes c of tables[s][c][low nibble] and
// tables[s][c][16 + high nibble], for all classes of the blocks [first, last).
struct Scan {
  CodeLayout layout;
  const std::uint8_t* codes;
  Terms terms;
  Index samples, first, last;
  const std::uint8_t* tables;  // [samples, per_row, 32]
  const Quantiser* quantisers;
  std::int32_t* scores;  // [samples, blocks * 64]
};

// `size` classes in rising order with their scores, among them all that reach `threshold`, which is
// the score of the last one wanted.
struct Shortlist {
  std::int32_t *classes, *scores;  // each has room for all classes and 64 more
  Index size;
  std::int32_t threshold;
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
  Quantiser (*quantise)(const float* x, Index n, std::uint8_t* levels);
  void (*scan)(const Scan&);
  // `scores` is padded to whole blocks with the lowest integer.
  void (*shortlist)(const std::int32_t* scores, Index padded, Index wanted, Shortlist&);

  // out[i] = w . rows[i]. The row `next` is fetched meanwhile.
  void (*dots)(const float* w, const float* next, const float* const* rows, Index count,
               Index width, float* out);
  void (*blend)(const Blend&, float* out);
  // A step of SGD on one row, whose gradient is the blend. `m` may be null. The rows that start
  // `next` floats further on are fetched meanwhile.
  void (*descend)(const Blend&, Descent, float* w, float* m, Index next);
};

}  // namespace lit_shift::cpu
