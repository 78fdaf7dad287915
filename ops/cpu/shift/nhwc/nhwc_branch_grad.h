// The middle step of a channels-last block's backward pass; nhwc_backward.cpp has the others.
#pragma once

#include "matrices.h"

namespace lit_shift::cpu::nhwc {

// As `cpu::branch_grad`.
void branch_grad(const Block&, const BlockGrads&, const std::vector<BnGradCoefficients>& norm);

}  // namespace lit_shift::cpu::nhwc
