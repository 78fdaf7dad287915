// The hashed head's CPU kernels, on raw pointers. wta_shapes.h has the layouts.
#pragma once

#include "../../search_shapes.h"

namespace lit_shift::cpu {

// hash.cpp. Writes the codes of the rows that `dirty` flags, or of all if it is null. With
// `abstain`, a code that has a window of equal values is -1. `rms`, if not null, gets each
// row's root mean square distance from the centre.
template <class Code>
void hash(const HashWindows&, const CodeLayout&, const float* rows, const float* centre,
          const bool* dirty, bool abstain, Code* codes, float* rms);
void fill_tables(const CodeLayout&, const std::int16_t* codes, const HashTables&);

// select.cpp; `keys` are the samples' own codes
void select_by_lookup(const HashWindows&, const CodeLayout&, const float* x, const std::uint8_t* codes,
                      ScoreTerms, const Selection&, const Sampling&);
void select_by_votes(const CodeLayout&, const std::int16_t* keys, const HashTables&, const Selection&);

// sparse.cpp. `grad` and `out` are [batch, num_active]; `bias` and `momentum_buffer` may be null.
void sparse_linear(const ActivePairs&, const float* x, const float* weight, const float* bias,
                   float* out);
void sparse_input_grad(const ActivePairs&, const float* grad, const float* weight, float* dx);
void sparse_weight_grad(const ActivePairs&, const float* grad, const float* x, float* dw);
// The squared norm of each row of that gradient.
void sparse_weight_norms(const ActivePairs&, const float* grad, const float* x, float* norms);
// Updates, and flags as dirty, the rows that have a pair whose gradient is not zero.
void sparse_sgd(const ActivePairs&, const float* grad, const float* x, SgdOptions, float* weight,
                float* momentum_buffer, bool* dirty);
void sparse_adamw(const ActivePairs&, const float* grad, const float* x, AdamWOptions, float* weight,
                  float* exp_avg, float* exp_avg_sq, bool* dirty);

// search.cpp
void bounded_topk(const Search&);

}  // namespace lit_shift::cpu
