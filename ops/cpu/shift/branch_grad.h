// The middle step of a block's backward pass; block_backward.cpp has the others.
#pragma once

#include "batch_norm.h"

namespace lit_shift::cpu {

// From a block's dy, and `norm`, which maps it to dz: the gradients of both convolutions and the
// first batch-norm, and all of dx except the part that flows through that batch-norm's statistics.
void branch_grad(const Block&, const BlockGrads&, const std::vector<BnGradCoefficients>& norm);

}  // namespace lit_shift::cpu
