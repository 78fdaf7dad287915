// Which instruction set the micro-kernels use, in the extension and in the exported library.
#pragma once

#include "../index.h"

namespace lit_shift::cpu {

// The order is that of INSTRUCTION_SETS in lit_shift/native/loaders.py. The baseline is SSE2 or NEON.
enum Isa : Index { kBaseline, kAvx2, kAvx512 };

// A build has the micro-kernels of every instruction set, or only of number LIT_SHIFT_ONLY_ISA.
#if defined(LIT_SHIFT_ONLY_ISA)
#define LIT_SHIFT_BUILDS(isa) ((isa) == LIT_SHIFT_ONLY_ISA)
#else
#define LIT_SHIFT_BUILDS(isa) 1
#endif

// The widest that this processor has.
Index best_isa();

// The one in use, at first the best. `select_isa` changes it for the whole process, and throws if
// the processor or the build lacks it.
Index current_isa();
void select_isa(Index wanted);

}  // namespace lit_shift::cpu
