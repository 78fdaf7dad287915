// Batch-norm, the ReLU after it and the shortcut, around the convolutions.
#pragma once

#include "shifted.cuh"
#include "sums.cuh"
#include "unshifted.cuh"

namespace lit_shift::cuda {

// A batch-norm and its input. `keep` is null, or each sample's factor on its output.
template <class T>
struct Normed {
  Norm norm;
  Index batch;
  Planes<T> x;
  const float* keep = nullptr;
};

// norm.cu. Given `moments` from `gemm`, these two write the norm's statistics.
Scratch<Affine> affine_table(const Norm&, PartialSums moments, Index count);
// out = relu(norm(x) + addend), if there is an addend.
template <class T>
void activate(const Normed<T>&, PartialSums moments, const Planes<T>& addend, const Planes<T>& out);

// norm_grad.cu. Both write the gradients of gamma and beta, and `dx`.
// Of `activate`. `gated` gets the gradient before the ReLU, and may be `grad`; `dx` may be `gated`.
template <class T>
void activate_grad(const Normed<T>&, const Planes<T>& grad, const Planes<T>& out, const Planes<T>& gated,
                   LayerGrads, const Planes<T>& dx);
// Of `Shifted` with this norm, whose table it returns.
template <class T>
Scratch<Affine> shifted_grad(const Normed<T>&, const Unshifted<T>& grad, LayerGrads, const Planes<T>& dx);

// shortcut.cu: out = relu(x), after 3x3 average pooling if the grid has a stride.
template <class T>
void shortcut(Index batch, Index channels, const Grid&, const Planes<T>& x, const Planes<T>& out);
// `gated` is room for the gradient before the ReLU, and may be `grad`.
template <class T>
void shortcut_grad(Index batch, Index channels, const Grid&, const Planes<T>& grad, const Planes<T>& out,
                   const Planes<T>& gated, const Planes<T>& dx);

LIT_SHIFT_DEVICE float inverse_deviation(const Norm& norm, float variance) {
  return 1 / sqrtf(variance + float(norm.eps));
}

LIT_SHIFT_DEVICE Affine affine_of(const Norm& norm, int c, float mean, float variance) {
  const float scale = norm.gamma[c] * inverse_deviation(norm, variance);
  return {scale, fmaf(-mean, scale, norm.beta[c])};
}

// With the statistics that the norm has.
LIT_SHIFT_DEVICE Affine affine_of(const Norm& norm, int c) {
  return affine_of(norm, c, norm.stats[c], norm.stats[norm.channels + c]);
}

}  // namespace lit_shift::cuda
