// Runs a whole network over one workspace, and allocates nothing.
//
// The exported library is built from these files too, as C++17 and without torch. Only bindings.h is not.
#pragma once

#include <functional>

#include "layout.h"

namespace lit_shift::cpu {

// Calls body(worker) once for each worker, and returns when all have. They need not run at the same time.
using RunWorkers = std::function<void(Index workers, const std::function<void(Index)>& body)>;

// The words of workspace that a call needs.
Index network_workspace_size(const Program&, const Layout&, Index batch, Index workers);

// `workspace` starts on a cache line. The result does not depend on the batch or the workers.
void run_network(const Program&, const Layout&, HeadArgs, const float* images, Index batch,
                 Index workers, const RunWorkers&, float* workspace, float* out);

}  // namespace lit_shift::cpu
