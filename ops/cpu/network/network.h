// Runs a whole network over one workspace, and allocates nothing.
#pragma once

#include "layout.h"

namespace lit_shift::cpu {

// The words of workspace that a call needs.
Index network_workspace_size(const Program&, const Layout&, Index batch, Index workers);

// `workspace` starts on a cache line. The result does not depend on the batch or the workers.
void run_network(const Program&, const Layout&, HeadArgs, const float* images, Index batch,
                 Index workers, float* workspace, float* out);

}  // namespace lit_shift::cpu
