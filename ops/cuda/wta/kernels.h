// The hashed head's CUDA kernels, with the arguments of ops/cpu/wta/kernels.h. T is the weight's
// type; features, logits and sums are float32. The host cannot check values without waiting for
// them, so the kernels pass over classes and coordinates that are out of range.
#pragma once

#include "../../search_shapes.h"
#include "../../wta_shapes.h"
#include "../runtime.h"

namespace lit_shift::cuda {

// hash.cu. A bucket's members come in no fixed order, which no vote depends on.
template <class T, class Code>
void hash(const HashWindows&, const CodeLayout&, const T* rows, const float* centre, const bool* dirty,
          bool abstain, Code* codes, float* rms);
void fill_tables(const CodeLayout&, const std::int16_t* codes, const HashTables&);

// lookup.cu, votes.cu
void select_by_lookup(const HashWindows&, const CodeLayout&, const float* x, const std::uint8_t* codes,
                      ScoreTerms, const Selection&, const Sampling&);
void select_by_votes(const CodeLayout&, const std::int16_t* keys, const HashTables&, const Selection&);

// sparse.cu
template <class T>
void sparse_linear(const ActivePairs&, const float* x, const T* weight, const T* bias, float* out);
template <class T>
void sparse_input_grad(const ActivePairs&, const float* grad, const T* weight, float* dx);

// row_grad.cu. These need the pairs' `by_class`.
template <class T>
void sparse_weight_grad(const ActivePairs&, const float* grad, const float* x, T* dw);
void sparse_weight_norms(const ActivePairs&, const float* grad, const float* x, float* norms);
template <class T>
void sparse_sgd(const ActivePairs&, const float* grad, const float* x, SgdOptions, T* weight, T* momentum_buffer,
                bool* dirty);
template <class T>
void sparse_adamw(const ActivePairs&, const float* grad, const float* x, AdamWOptions, T* weight, T* exp_avg,
                  T* exp_avg_sq, bool* dirty);

// search.cu
void bounded_topk(const Search&);

}  // namespace lit_shift::cuda
