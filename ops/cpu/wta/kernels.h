// The hashed head's CPU kernels, on raw pointers. wta_shapes.h has the layouts.
#pragma once

#include "../../wta_shapes.h"

namespace lit_shift::cpu {

// hash.cpp. Writes the codes of the rows that `dirty` flags, or of all if it is null. With
// `abstain`, a code that has a window of equal values is -1. `spreads`, if not null, gets each
// row's root mean square distance from the centre.
template <class Code>
void hash(const Windows&, const CodeLayout&, const float* rows, const float* centre,
          const bool* dirty, bool abstain, Code* codes, float* spreads);
void fill_tables(const CodeLayout&, const std::int16_t* codes, const Tables&);

// select.cpp; `keys` are the samples' own codes
void select_by_lookup(const Windows&, const CodeLayout&, const float* x, const std::uint8_t* codes,
                      Terms, const Choice&, const Sampling&);
void select_by_votes(const CodeLayout&, const std::int16_t* keys, const Tables&, const Choice&);

// sparse.cpp. `grad` and `out` are [batch, count]; `bias` and `momentum` may be null.
void sparse_linear(const Pairs&, const float* x, const float* weight, const float* bias,
                   float* out);
void sparse_input_grad(const Pairs&, const float* grad, const float* weight, float* dx);
void sparse_weight_grad(const Pairs&, const float* grad, const float* x, float* dw);
// The squared norm of each row of that gradient.
void sparse_weight_norms(const Pairs&, const float* grad, const float* x, float* norms);
// Updates, and flags as dirty, the rows that have a pair whose gradient is not zero.
void sparse_sgd(const Pairs&, const float* grad, const float* x, Descent, float* weight,
                float* momentum, bool* dirty);
void sparse_adamw(const Pairs&, const float* grad, const float* x, Adam, float* weight,
                  float* exp_avg, float* exp_avg_sq, bool* dirty);

// screen.cpp. Row n of the weight, less a row that is common to all, is within steps[n] / 2 of
// steps[n] * bytes[n].
struct ByteRows {
  const std::int8_t* bytes;  // [classes, width]
  const float* steps;        // [classes]
};
// The `k` highest of sparse_linear's logits and their classes, as [batch, k]. NaN is the highest.
void screened_topk(const Pairs&, const float* x, const float* weight, const float* bias, ByteRows,
                   Index k, float* values, Index* classes);

}  // namespace lit_shift::cpu
