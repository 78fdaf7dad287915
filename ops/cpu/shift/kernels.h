// The shift family's CPU kernels, on raw pointers. shift_shapes.h has the layouts.
#pragma once

#include <vector>

#include "../../shift_operands.h"

namespace lit_shift::cpu {

using ConvBn = ConvBnOf<float>;
using Block = BlockOf<float>;
using BlockGrads = BlockGradsOf<float>;

inline float branch_scale_of(const Block& block, Index n) { return block.branch_scale ? block.branch_scale[n] : 1; }

// shift.cpp
void shift(Index batch, Index channels, Index pixels, const ShiftOffsets&, const float* x,
           float* out);
void shift_grad(Index batch, Index channels, Index pixels, const ShiftOffsets&, const float* grad,
                float* dx);

// shift_conv.cpp; weight is [out, in/groups] and bias may be null
void shift_conv(const ConvShape&, const float* x, const float* weight, const float* bias,
                float* out);
void shift_conv_input_grad(const ConvShape&, const float* grad, const float* weight, float* dx);
void shift_conv_weight_grad(const ConvShape&, const float* grad, const float* x, float* dw);

// block_forward.cpp, block_backward.cpp
void blocks(const std::vector<Block>&);
void blocks_grad(const std::vector<Block>&, const float* grad, const std::vector<BlockGrads>&);

// stem.cpp
void stem(const StemShape&, const float* x, const ConvBn&, float* out);
void stem_grad(const StemShape&, const float* grad, const float* out, const float* x,
               const ConvBn&, ConvBnGrads);

}  // namespace lit_shift::cpu
