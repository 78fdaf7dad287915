// Inference in int8 with AVX2.
#if defined(__x86_64__)
#define LIT_SHIFT_ISA int8_avx2
#define LIT_SHIFT_LANES 8
#define LIT_SHIFT_INT8
#define LIT_SHIFT_TARGET "avx2,fma"
#include "instantiate.h"
#endif
