// Blocks that run channels-last, as [batch * pixels, channels] matrices; `BlockOf` has the formula.
//
// With pixels along the lanes, a wide block on a small plane wastes lanes, and sums across them for each
// weight's gradient. With channels along the lanes, every product is one dense GEMM, a stride only picks
// rows, and the plane's size is of no account. But then a group must fill its vectors, and shift as one.
//
// A chain takes and gives NCHW, as its caller sees it. z, dy, dx and the inner blocks' out are channels-last.
#pragma once

#include "../kernels.h"

namespace lit_shift::cpu::nhwc {

// How many of the chain's last blocks are faster so. The forward and the backward pass get the same answer.
std::size_t suitable_blocks(const std::vector<Block>& chain);

void blocks(std::vector<Block> chain);
void blocks_grad(std::vector<Block> chain, const float* grad, const std::vector<BlockGrads>&);

}  // namespace lit_shift::cpu::nhwc
