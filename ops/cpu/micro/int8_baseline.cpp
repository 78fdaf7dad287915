// Inference in int8 on any processor.
#include "../isa.h"
#if LIT_SHIFT_BUILDS(0)
#define LIT_SHIFT_ISA int8_baseline
#define LIT_SHIFT_LANES 4
#define LIT_SHIFT_INT8
#include "instantiate.h"
#endif
