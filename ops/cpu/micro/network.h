// The micro-kernels of whole-network inference.
//
// A map is rows of 32-bit words, one word for each pixel, typed as float. A word holds one float32
// channel, or two neighbouring bfloat16 channels, or four uint8 ones, with the first in its low bits. Rows
// are padded to whole cache lines, and the padding holds anything, so the GEMM needs no masks.
#pragma once

#include <vector>

#include "../../shift_shapes.h"
#include "../lines.h"

namespace lit_shift::cpu {

constexpr Index kPackedChannels = 6, kInt8HeaderWords = 3;

struct Rows {
  const float* first;
  Index pitch, count;
};

// dst = bias + weights * the rows of all sources + residual, and any ReLU, in whole lines.
// For every kPackedChannels outputs, `weights` holds their biases and then a word each for each row.
// A line beyond their end may be read.
//
// In int8, dst = clamp(round((bias + weights * rows + residual_scale * residual) * scale), 0, 255), and the
// sum is an exact int32. A panel has the four outputs of one word: their int32 biases, their scales, their
// residual scales, and then a word each for each row.
struct PackedGemmArgs {
  const float* weights;
  const Rows* sources;
  Index source_count, channels, pixels;
  float* dst;
  Index dst_pitch;
  bool relu = true;                 // in int8 the clamp is one, where 0 stands for 0
  const float* residual = nullptr;  // with the pitch of dst
  float* scratch = nullptr;         // for int8: 2 * (a line more than the pixels' lines) for each row

  Index depth() const {
    Index rows = 0;
    for (Index s = 0; s < source_count; ++s) rows += sources[s].count;
    return rows;
  }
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

// Pixels of red, green and blue bytes. Either stride may be negative, or the larger one.
struct ImageView {
  const std::uint8_t* pixels;
  Index width, height, row_bytes, step_bytes = 3;
  bool has_padding = false;  // a fourth byte, which may be read

  const std::uint8_t* at(Index x, Index y) const { return pixels + y * row_bytes + x * step_bytes; }
  ImageView transposed() const { return {pixels, height, width, step_bytes, row_bytes, has_padding}; }
};

// What one output pixel of a filter reads. The weights have so many binary places.
constexpr int kWeightPlaces = 22;
struct Taps {
  Index start;
  std::vector<std::int32_t> weights;
};

struct NetworkKernels {
  Index channels_per_word;
  void (*gemm)(const PackedGemmArgs&);
  void (*float32_gemm)(const PackedGemmArgs&);  // float32 sources and weights; not for int8
  // For int8: words of clamp(round(x * scale + zero_point), 0, 255), at the pitch of these float32 rows.
  void (*quantize)(Rows, Index pixels, float scale, float zero_point, float* dst);
  bool (*has_nan)(const float* values, Index count);  // for int8
  // Copies these segments of each row.
  void (*gather)(Rows, const GatherSegment* segments, Index count, Index stride, float* dst, Index pitch);
  void (*move_spill)(const SpillArgs&);
  // Output rows [first, last) of each plane's 3x3 average. Around it lie zeros, or in int8 the row's word
  // of `padding`, unless that is null.
  void (*pool)(Rows, const float* padding, Grid, Index first, Index last, float* dst, Index pitch);
  // Each channel's mean; and the map itself. Both are float32.
  void (*mean)(const float* map, Index channels, Index pixels, float* out);
  void (*to_nchw)(const float* map, Index channels, Index pixels, float* out);
  // The classifier: out[r] = w . rows[r], while `next` is fetched.
  void (*dots)(const float* w, const float* next, const float* const* rows, Index count, Index width, float* out);
  // For float32's table: filters each row into a column of `out`, whose `count` rows are padded to whole lines.
  // `staged` has room for a line's worth of the image's rows, and a line more.
  void (*filter_lines)(const ImageView&, const Taps*, Index count, std::uint32_t* staged, std::uint32_t* out);

  bool is_int8() const { return channels_per_word == 4; }
};

// For float32, bfloat16 or int8, which have 1, 2 and 4 channels in a word. Null for any other number, and
// for bfloat16 unless the instruction set in use has its dot products.
const NetworkKernels* network_kernels(Index channels_per_word);

namespace baseline { extern const NetworkKernels kNetwork; }
namespace avx2 { extern const NetworkKernels kNetwork; }
namespace avx512 { extern const NetworkKernels kNetwork; }
namespace avx512_bf16 { extern const NetworkKernels kNetwork; }
namespace int8_baseline { extern const NetworkKernels kNetwork; }
namespace int8_avx2 { extern const NetworkKernels kNetwork; }
namespace int8_vnni { extern const NetworkKernels kNetwork; }
namespace int8_dotprod { extern const NetworkKernels kNetwork; }

}  // namespace lit_shift::cpu
