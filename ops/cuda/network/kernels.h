// A folded network's three stages. Only the first and the last touch the caller's tensors, so the
// blocks' launches can be replayed as a graph.
#pragma once

#include "../runtime.h"
#include "layout.h"

namespace lit_shift::cuda::network {

template <class T>
void stem(const Layout& layout, const float* images, T* workspace);

template <class T>
void blocks(const Layout& layout, bool tf32, T* workspace);

// `means` holds [batch, channels] floats where the head has a weight.
template <class T>
void apply_head(const Layout& layout, const HeadArgs& head, T* workspace, float* means, float* out);

}  // namespace lit_shift::cuda::network
