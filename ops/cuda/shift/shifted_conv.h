// The fused convolution as a block uses it.
#pragma once

#include "kernels.h"

namespace lit_shift::cuda {

struct Affine;
struct Moments;

// With `norm`, the convolution reads relu(norm(x)). `bias` and `moments` may be null too.
template <class T>
void shifted_conv(const ConvShape&, const T* x, const Affine* norm, const float* weight,
                  const float* bias, T* out, Moments* moments);
template <class T>
void shifted_conv_weight_grad(const ConvShape&, const T* grad, const T* x, const Affine* norm,
                              float* dw);

}  // namespace lit_shift::cuda
