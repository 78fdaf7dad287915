// What the CPU's and the GPU's inference programs have in common, free of torch types.
#pragma once

#include "index.h"

namespace lit_shift {

// A network's feature maps take turns in this many regions of one workspace.
constexpr Index kRegions = 4;

// lit_shift/compiler/program.py has the same values.
enum StepKind : Index {
  kStem,  // the 3x3 convolution of the image
  kConv,  // grouped 1x1 convolution with shifted loads
  kCopy,  // channel shuffle, or a shift with zero padding, which both have to copy their map
};

// What becomes of the last map: it is written as NCHW; or averaged over its pixels; or averaged and
// classified by a linear layer.
struct HeadArgs {
  bool averages;
  Index classes;               // the width of the result
  const float *weight, *bias;  // [classes, channels] and [classes], or null
};

}  // namespace lit_shift
