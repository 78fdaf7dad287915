// Runs a whole network over one buffer, and allocates nothing.
#pragma once

#include "layout.h"

namespace lit_shift::cpu {

// What becomes of the last map: it is written as it is; or averaged; or averaged and classified.
struct Ending {
  bool averages;
  Index classes;
  const float *weight, *bias;  // [classes, channels] and [classes], or null
};

// The words of buffer that a call needs.
Index network_room(const Program&, const Layout&, Index batch, Index workers);

// `buffer` starts on a cache line. The result does not depend on the batch or the workers.
void run_network(const Program&, const Layout&, Ending, const float* images, Index batch,
                 Index workers, float* buffer, float* out);

}  // namespace lit_shift::cpu
