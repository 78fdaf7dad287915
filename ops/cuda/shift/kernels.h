// The shift family's CUDA kernels, on raw pointers. T is the activations' type; parameters, their
// gradients and all sums are float32.
#pragma once

#include <vector>

#include "../../shift_operands.h"
#include "../runtime.h"

namespace lit_shift::cuda {

// shift.cu
template <class T>
void shift(Index batch, Index channels, Index pixels, const ShiftOffsets&, const T* x, T* out);
template <class T>
void shift_grad(Index batch, Index channels, Index pixels, const ShiftOffsets&, const T* grad, T* dx);
// The same for a shifted map that the grid's stride has sampled.
template <class T>
void shift_transpose(Index batch, Index channels, const Grid&, const ShiftOffsets&, const T* grad, T* dx);

// shift_conv.cu
template <class T>
void shift_conv(const ConvShape&, const T* x, const float* weight, const float* bias, T* out);
template <class T>
void shift_conv_input_grad(const ConvShape&, const T* grad, const float* weight, T* dx);
template <class T>
void shift_conv_weight_grad(const ConvShape&, const T* grad, const T* x, float* dw);

// blocks.cu
template <class T>
void blocks(const std::vector<BlockOf<T>>&);
template <class T>
void blocks_grad(const std::vector<BlockOf<T>>&, const T* grad, const std::vector<BlockGradsOf<T>>&);

// stem.cu
template <class T>
void stem(const StemShape&, const T* x, const ConvBnOf<T>&, T* out);
template <class T>
void stem_grad(const StemShape&, const T* grad, const T* out, const T* x, const ConvBnOf<T>&,
               ConvBnGrads);

}  // namespace lit_shift::cuda
