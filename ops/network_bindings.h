// The checks that `cpu_network` and `cuda_network` share.
#pragma once

#include "encoding.h"
#include "network_shapes.h"

namespace lit_shift {

// `channels` are those of the last map. Without a weight, the rank of `out` says whether to average.
inline HeadArgs head_of(const OptionalTensor& weight, const OptionalTensor& bias, const Tensor& out,
                        Index channels) {
  const Index classes = weight && weight->dim() ? weight->size(0) : channels;
  return {weight || out.dim() == 2, classes, checked<float>(weight, "weight", {classes, channels}),
          checked<float>(bias, "bias", {classes})};
}

// The sizes are those of the last map.
inline float* head_output(const HeadArgs& head, const Tensor& out, Index batch, Index height, Index width) {
  return head.averages ? checked<float>(out, "out", {batch, head.classes})
                       : checked<float>(out, "out", {batch, head.classes, height, width});
}

}  // namespace lit_shift
