// Builds the micro-kernels for one instruction set. The including file defines LIT_SHIFT_ISA (a
// namespace), LIT_SHIFT_LANES and, unless it is the baseline, LIT_SHIFT_TARGET. The exported library
// defines LIT_SHIFT_INFERENCE_ONLY, and has none of the files of training.
//
// Library headers come before the target pragma: their inline functions are shared between object
// files, and must not be compiled with instructions that the processor may lack.
#include <algorithm>
#include <cstring>
#include <type_traits>
#if LIT_SHIFT_LANES > 4
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(LIT_SHIFT_INT8) || defined(LIT_SHIFT_INFERENCE_ONLY)
#include "network.h"
#elif defined(LIT_SHIFT_BFLOAT16)
#define LIT_SHIFT_AUTOCAST
#include "micro.h"
#else
#define LIT_SHIFT_TRAINING
#include "micro.h"
#endif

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
// The rest builds on those two, and word_rows.h, scan.h and the nhwc files on what precedes them.
#include "dots.h"
#include "packed_gemm.h"
#if defined(LIT_SHIFT_INT8)
#include "int8_words.h"
#if defined(LIT_SHIFT_INT8_DOT)
#include "int8_dot_gemm.h"
#else
#include "int8_pair_gemm.h"
#endif
#endif
#include "filter.h"
#include "resample.h"
#include "word_rows.h"
#if defined(LIT_SHIFT_AUTOCAST) || defined(LIT_SHIFT_TRAINING)
#include "weight_grad.h"
#include "gemm.h"
#include "nhwc_gemm.h"
#endif
#if defined(LIT_SHIFT_AUTOCAST)
#include "rounded_gemms.h"
#elif defined(LIT_SHIFT_TRAINING)
#include "row_passes.h"
#include "nhwc_passes.h"
#include "shortlist.h"
#if LIT_SHIFT_LANES == 16
#include "scan_vnni.h"
#endif
#include "scan.h"
#include "search.h"
#include "sparse_rows.h"
#include "winners.h"
#endif
}  // namespace

#if defined(LIT_SHIFT_INT8)
const NetworkKernels kNetwork = {.channels_per_word = Int8Words::kChannels,
                                 .gemm = int8_gemm,
                                 .float32_gemm = nullptr,
                                 .quantize = quantize_rows,
                                 .has_nan = has_nan,
                                 .gather = gather,
                                 .move_spill = move_spill<Int8Words>,
                                 .pool = pool_planes<BytePairs>,
                                 .mean = mean<Int8Words>,
                                 .to_nchw = to_nchw<Int8Words>,
                                 .dots = dots,
                                 .filter_lines = nullptr};
#elif defined(LIT_SHIFT_BFLOAT16)
const NetworkKernels kNetwork = kNetworkOf<Bfloat16Words>;
#else
const NetworkKernels kNetwork = kNetworkOf<Float32Words>;
#endif

#if defined(LIT_SHIFT_AUTOCAST)
MicroKernels rounding_micro() {
  MicroKernels kernels = avx512::kMicro;
  kernels.gemm = rounded_gemm;
  kernels.weight_grad = rounded_weight_grad;
  kernels.nhwc.step_macs = 2 * kStepWords;
  kernels.nhwc.conv = rounded_conv;
  kernels.nhwc.outer_products = rounded_outer_products;
  kernels.nhwc.pack = rounded_pack;
  return kernels;
}
#elif defined(LIT_SHIFT_TRAINING)
const MicroKernels kMicro = {
    .gemm = float32_gemm,
    .weight_grad = weight_grad<Float32Words>,
    .sum_rows = sum_rows,
    .squared_deviations = squared_deviations,
    .subtract_mean = subtract_mean,
    .bn_add = bn_add,
    .relu_grad = relu_grad,
    .bn_grad_sums = bn_grad_sums,
    .bn_grad = bn_grad,
    .subsample = subsample,
    .subsample_grad = subsample_grad,
    .pool = pool,
    .pool_grad = pool_grad,
    .nhwc = {.lanes = kLanes,
             .step_macs = kStepWords,
             .conv = conv<Float32Words>,
             .outer_products = outer_products<Float32Words>,
             .pack = pack,
             .transpose = transpose,
             .gather = gather_rows,
             .column_sums = column_sums,
             .column_moments = column_moments,
             .centre = centre,
             .bn_add = bn_add_columns,
             .copy = copy_columns,
             .relu_grad = relu_grad_columns,
             .bn_grad_sums = bn_grad_column_sums,
             .bn_grad = bn_grad_columns,
             .pool = pool_columns,
             .pool_grad = pool_grad_line},
    .wta = {.window_argmax = window_argmax,
            .quantize = quantize,
            .scan = scan,
            .add_candidates = add_candidates,
            .prune = prune,
            .sampling_keys = sampling_keys,
            .topk_threshold = topk_threshold,
            .dots = dots,
            .weighted_sum = weighted_sum,
            .gather_weighted_sum = gather_weighted_sum,
            .sgd_step = sgd_step,
            .adamw_step = adamw_step,
            .query_luts = query_luts,
            .upper_bounds = upper_bounds,
            .block_maxima = block_maxima,
            .reaching = reaching,
            .scattered_dots = scattered_dots}};
#endif

}  // namespace lit_shift::cpu::LIT_SHIFT_ISA

#if defined(LIT_SHIFT_TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif
