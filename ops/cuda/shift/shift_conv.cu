// The grouped 1x1 convolution of a shifted map. The forward pass and the weight's gradient shift as
// they load. The input's gradient is that of the shifted map, moved back by a second kernel.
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
  gemm(pack_weights<T>({Weight(weight, s.groups, s.out, s.in)})[0], Shifted(x, s.in, s.grid, s.shift),
       s.batch, {.out = slice_of(s, out), .bias = bias}, s.tf32);
}

template <class T>
void shift_conv_weight_grad(const ConvShape& s, const T* grad, const T* x, float* dw) {
  WeightGrads grads(s.tf32);
  grads.add(Weight(nullptr, s.groups, s.out, s.in).transpose(), Shifted(x, s.in, s.grid, s.shift),
            slice_of(s, grad), s.batch, dw);
  grads.finish();
}

template <class T>
void shift_conv_input_grad(const ConvShape& s, const T* grad, const float* weight, T* dx) {
  const Scratch<T> shifted(s.batch * s.in * s.grid.out_pixels());
  gemm(pack_weights<T>({Weight(weight, s.groups, s.out, s.in).transpose()})[0], slice_of(s, grad), s.batch,
       {.out = {shifted.at(), s.in, s.grid.out_pixels()}}, s.tf32);
  unshift(s.batch, s.in, s.grid, s.shift, shifted.at(), dx);
}

#define INSTANTIATE(T)                                                                  \
  template void shift_conv(const ConvShape&, const T*, const float*, const float*, T*); \
  template void shift_conv_weight_grad(const ConvShape&, const T*, const T*, float*);   \
  template void shift_conv_input_grad(const ConvShape&, const T*, const float*, T*);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)

}  // namespace lit_shift::cuda
