// The micro-kernels of whole-network inference.
//
// A map is rows of 32-bit words, one word for each pixel, typed as float. A word holds one float32
// channel, or two neighbouring bfloat16 channels with the first in its low half. Rows are padded to
// whole cache lines, and the padding holds anything, so the GEMM needs no masks.
#pragma once

#include "../../shift_shapes.h"
#include "../lines.h"

namespace lit_shift::cpu {

constexpr Index kPackedChannels = 6;

struct Rows {
  const float* first;
  Index pitch, count;
};

// dst = relu(bias + weights * the rows of all sources + residual), in whole lines.
// For every kPackedChannels outputs, `weights` holds their biases and then a word each for each row.
// A line beyond their end may be read.
struct PackedGemmArgs {
  const float* weights;
  const Rows* sources;
  Index source_count, channels, pixels;
  float* dst;
  Index dst_pitch;
  const float* residual = nullptr;  // with the pitch of dst
};

// Words [to, to + count) take every stride-th word from `from` on. The rest of a line's length
// becomes zero, so segments come in ascending order.
struct GatherSegment {
  Index to, from, count;
};

// Address shift spills from a plane into its neighbour. So in pixels [begin, end), each channel takes
// the next one's value, or the previous one's. The channel at the open end takes `incoming`, whose first
// word is pixel `begin`.
struct SpillArgs {
  float* rows;
  Index pitch, count, begin, end;
  const float* incoming;  // may be read a line beyond either end
  bool forward;
};

struct NetworkKernels {
  Index channels_per_word;
  void (*gemm)(const PackedGemmArgs&);
  void (*float32_gemm)(const PackedGemmArgs&);  // float32 sources and weights
  // Copies these segments of each row.
  void (*gather)(Rows, const GatherSegment* segments, Index count, Index stride, float* dst, Index pitch);
  void (*move_spill)(const SpillArgs&);
  // Output rows [first, last) of each plane's 3x3 average.
  void (*pool)(Rows, Grid, Index first, Index last, float* dst, Index pitch);
  // Each channel's mean; and the map itself. Both are float32.
  void (*mean)(Rows, Index pixels, float* out);
  void (*to_nchw)(Rows, Index pixels, float* out);
  // The classifier: out[r] = w . rows[r], while `next` is fetched.
  void (*dots)(const float* w, const float* next, const float* const* rows, Index count, Index width, float* out);
};

// For bfloat16, null unless the instruction set in use has its dot products.
const NetworkKernels* network_kernels(bool bfloat16);

namespace baseline { extern const NetworkKernels kNetwork; }
namespace avx2 { extern const NetworkKernels kNetwork; }
namespace avx512 { extern const NetworkKernels kNetwork; }
namespace avx512_bf16 { extern const NetworkKernels kNetwork; }

}  // namespace lit_shift::cpu
