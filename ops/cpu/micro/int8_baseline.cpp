// Inference in int8 on any processor.
#define LIT_SHIFT_ISA int8_baseline
#define LIT_SHIFT_LANES 4
#define LIT_SHIFT_INT8
#include "instantiate.h"
