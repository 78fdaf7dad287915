// The micro-kernels for AVX2 with FMA.
#include "../isa.h"
#if defined(__x86_64__) && LIT_SHIFT_BUILDS(1)
#define LIT_SHIFT_ISA avx2
#define LIT_SHIFT_LANES 8
#define LIT_SHIFT_TARGET "avx2,fma,popcnt"
#include "instantiate.h"
#endif
