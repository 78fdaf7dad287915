// The grouped 1x1 convolution of a shifted NCHW map:  out = weight * shift(x) + bias.
//
// It has no kernel of its own. The forward pass is gemm.cu, and the weight's gradient weight_grad.cu, both
// with a source that shifts as it loads. The input's gradient is that of the shifted map, which
// `shift_transpose` then moves back, since a GEMM's epilogue could do that only with atomics.
#include "conv.h"

namespace lit_shift::cuda {
namespace {

// The convolution's slice of the result, or of its gradient.
template <class T>
Planes<T> slice_of(const ConvShape& s, const T* result) {
  return {result, s.shortcut + s.out, s.grid.out_pixels(), s.shortcut};
}

}  // namespace

template <class T>
void shift_conv(const ConvShape& s, const T* x, const float* weight, const float* bias, T* out) {
  gemm(pack_weights<T>({WeightView(weight, s.groups, s.out, s.in)})[0], ShiftedPlanes(x, s.in, s.grid, s.shift),
       s.batch, {.out = slice_of(s, out), .bias = bias}, s.tf32);
}

template <class T>
void shift_conv_weight_grad(const ConvShape& s, const T* grad, const T* x, float* dw) {
  WeightGrads grads(s.tf32);
  grads.add(WeightView(nullptr, s.groups, s.out, s.in).transpose(), ShiftedPlanes(x, s.in, s.grid, s.shift),
            slice_of(s, grad), s.batch, dw);
  grads.finish();
}

template <class T>
void shift_conv_input_grad(const ConvShape& s, const T* grad, const float* weight, T* dx) {
  const Workspace<T> shifted(s.batch * s.in * s.grid.out_pixels());
  gemm(pack_weights<T>({WeightView(weight, s.groups, s.out, s.in).transpose()})[0], slice_of(s, grad), s.batch,
       {.out = {shifted.at(), s.in, s.grid.out_pixels()}}, s.tf32);
  shift_transpose(s.batch, s.in, s.grid, s.shift, shifted.at(), dx);
}

#define INSTANTIATE(T)                                                                  \
  template void shift_conv(const ConvShape&, const T*, const float*, const float*, T*); \
  template void shift_conv_weight_grad(const ConvShape&, const T*, const T*, float*);   \
  template void shift_conv_input_grad(const ConvShape&, const T*, const float*, T*);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)
#undef INSTANTIATE

}  // namespace lit_shift::cuda
