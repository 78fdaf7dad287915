// Builds the micro-kernels for one instruction set. The including file defines LIT_SHIFT_ISA (a
// namespace), LIT_SHIFT_LANES and, unless it is the baseline, LIT_SHIFT_TARGET.
//
// Library headers come before the target pragma: their inline functions are shared between object
// files, and must not be compiled with instructions that the processor may lack.
#include <algorithm>
#include <cstring>
#include <type_traits>
#if LIT_SHIFT_LANES > 4
#include <immintrin.h>
#endif

#include "micro.h"

#define LIT_SHIFT_PRAGMA_TEXT(text) _Pragma(#text)
#define LIT_SHIFT_PRAGMA(text) LIT_SHIFT_PRAGMA_TEXT(text)

#if defined(LIT_SHIFT_TARGET) && defined(__clang__)
LIT_SHIFT_PRAGMA(clang attribute push(__attribute__((target(LIT_SHIFT_TARGET))),
                                      apply_to = function))
#elif defined(LIT_SHIFT_TARGET)
LIT_SHIFT_PRAGMA(GCC target(LIT_SHIFT_TARGET))
#endif

namespace lit_shift::cpu::LIT_SHIFT_ISA {
namespace {
#include "simd.h"
#include "words.h"
// The rest builds on those two, and word_rows.h and scan.h on what precedes them.
#include "packed.h"
#include "resample.h"
#include "word_rows.h"
#if !defined(LIT_SHIFT_PAIRS)
#include "correlate.h"
#include "multiply.h"
#include "row_passes.h"
#include "shortlist.h"
#if LIT_SHIFT_LANES == 16
#include "scan_vnni.h"
#endif
#include "scan.h"
#include "sparse_rows.h"
#include "winners.h"
#endif
}  // namespace

#if defined(LIT_SHIFT_PAIRS)
const NetworkMicro kNetwork = kNetworkOf<Pairs>;
#else
const Micro kMicro = {multiply,  correlate, sum_rows,  spread,         centre, activate, relu_grad,
                      norm_sums, norm_grad, subsample, subsample_grad, pool,   pool_grad,
                      {winners, quantise, scan, offer, narrow, sampling_keys, bound_of_best, dots, blend,
                       gather_blend, descend, adamw, byte_dots},
                      kNetworkOf<Floats>};
#endif

}  // namespace lit_shift::cpu::LIT_SHIFT_ISA

#if defined(LIT_SHIFT_TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif
