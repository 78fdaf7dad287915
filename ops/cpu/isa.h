// Which instruction set the micro-kernels use, in the extension and in the exported library.
#pragma once

#include "../index.h"

namespace lit_shift::cpu {

// The order is that of INSTRUCTION_SETS in lit_shift/native/loaders.py. The baseline is SSE2 or NEON.
enum Isa : Index { kBaseline, kAvx2, kAvx512 };

// The widest that this processor has.
Index best_isa();

// The one in use, at first the best. `select_isa` changes it for the whole process, and throws if
// the processor lacks it.
Index current_isa();
void select_isa(Index wanted);

}  // namespace lit_shift::cpu
