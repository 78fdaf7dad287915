// Inference in int8 with AVX-512 VNNI.
#include "../isa.h"
#if defined(__x86_64__) && LIT_SHIFT_BUILDS(2)
#define LIT_SHIFT_ISA int8_vnni
#define LIT_SHIFT_LANES 16
#define LIT_SHIFT_INT8
#define LIT_SHIFT_INT8_DOT
#define LIT_SHIFT_TARGET "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"
#include "instantiate.h"
#endif
