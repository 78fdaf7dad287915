// 128-bit vectors of whatever the compiler targets by default: SSE2 or NEON.
#include "../isa.h"
#if LIT_SHIFT_BUILDS(0)
#define LIT_SHIFT_ISA baseline
#define LIT_SHIFT_LANES 4
#include "instantiate.h"
#endif
