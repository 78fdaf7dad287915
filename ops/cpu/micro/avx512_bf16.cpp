// Inference in bfloat16, and the blocks' GEMMs under autocast.
#include "../isa.h"
#if defined(__x86_64__) && LIT_SHIFT_BUILDS(2)
#define LIT_SHIFT_ISA avx512_bf16
#define LIT_SHIFT_LANES 16
#define LIT_SHIFT_BFLOAT16
#define LIT_SHIFT_TARGET "avx2,fma,popcnt,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16"
#include "instantiate.h"
#endif
