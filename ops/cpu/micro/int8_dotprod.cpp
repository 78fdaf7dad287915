// Inference in int8 with ARM's dot products.
#if defined(__aarch64__)
#define LIT_SHIFT_ISA int8_dotprod
#define LIT_SHIFT_LANES 4
#define LIT_SHIFT_INT8
#define LIT_SHIFT_INT8_DOT
#include "instantiate.h"
#endif
