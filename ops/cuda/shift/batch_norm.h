// Batch-norm, the ReLU after it and the shortcut, around the convolutions.
#pragma once

#include "shifted.cuh"
#include "sums.cuh"
#include "shift_transpose.cuh"

namespace lit_shift::cuda {

// A batch-norm and its input. `branch_scale` is null, or each sample's factor on its output.
template <class T>
struct BnInput {
  BatchNorm norm;
  Index batch;
  Planes<T> x;
  const float* branch_scale = nullptr;
};

// batch_norm.cu. Given `moments` from `gemm`, these two write the norm's statistics.
Workspace<Affine> affine_table(const BatchNorm&, PartialSums moments, Index count);
// out = norm(x) + residual, if there is a residual; then the ReLU, if wanted.
template <class T>
void bn_add(const BnInput<T>&, PartialSums moments, const Planes<T>& residual, bool relu, const Planes<T>& out);

// batch_norm_grad.cu. Both write the gradients of gamma and beta, and `dx`.
// Of `bn_add`. `before_relu` gets the gradient before the ReLU, and may be `grad`; `dx` may be `before_relu`.
// Without a ReLU, `relu_out` is empty and `before_relu` is `grad`.
template <class T>
void bn_add_grad(const BnInput<T>&, const Planes<T>& grad, const Planes<T>& relu_out, const Planes<T>& before_relu,
                 ConvBnGrads, const Planes<T>& dx);
// Of `ShiftedPlanes` with this norm, whose table it returns.
template <class T>
Workspace<Affine> bn_relu_shift_grad(const BnInput<T>&, const ShiftTranspose<T>& grad, ConvBnGrads,
                                     const Planes<T>& dx);

// shortcut.cu: out = x, after 3x3 average pooling if the grid has a stride; then the ReLU, if wanted.
template <class T>
void shortcut(Index batch, Index channels, const Grid&, const Planes<T>& x, bool relu, const Planes<T>& out);
// Returns the map that holds x's gradient: `before_relu`, or under a stride `dx`. The rest is as for `bn_add_grad`.
template <class T>
Planes<T> shortcut_grad(Index batch, Index channels, const Grid&, const Planes<T>& grad, const Planes<T>& relu_out,
                        const Planes<T>& before_relu, const Planes<T>& dx);

LIT_SHIFT_DEVICE float inverse_std(const BatchNorm& norm, float variance) {
  return 1 / sqrtf(variance + float(norm.eps));
}

LIT_SHIFT_DEVICE Affine affine_of(const BatchNorm& norm, int c, float mean, float variance) {
  const float scale = norm.gamma[c] * inverse_std(norm, variance);
  return {scale, fmaf(-mean, scale, norm.beta[c])};
}

// With the statistics that the norm has.
LIT_SHIFT_DEVICE Affine affine_of(const BatchNorm& norm, int c) {
  return affine_of(norm, c, norm.stats[c], norm.stats[norm.channels + c]);
}

}  // namespace lit_shift::cuda
