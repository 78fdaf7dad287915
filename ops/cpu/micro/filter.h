// One pass of a separable filter over an image's lines:
//   out[i][line] = clamp((sum_k weights[i][k] * in[line][start[i] + k] + 2^21) >> 22, 0, 255), in each channel.
//
// Layout. The input has any strides, so a turned or mirrored image needs no copy. The output is the
// transpose, with a word for each pixel.
//
// Tiling. Lines run along the lanes, so that no sum crosses lanes, however many taps there are. A cache
// line's worth of them is first copied side by side.

template <int kPixelBytes>
LIT_SHIFT_INLINE void interleave_lines(const ImageView& in, Index first, Index lines, Index pitch, std::uint32_t* to) {
  constexpr Index kAhead = 24;  // the processor does not fetch down a column by itself
  const std::uint8_t* from = in.pixels + first * in.row_bytes;
  const Index row_bytes = in.row_bytes, step = in.step_bytes, width = in.width;
  for (Index x = 0; x < width; ++x, from += step, to += pitch) {
    __builtin_prefetch(from + std::min(kAhead, width - 1 - x) * step + (lines - 1) * row_bytes);
    LIT_SHIFT_UNROLL for (Index line = 0; line < lines; ++line) std::memcpy(to + line, from + line * row_bytes, kPixelBytes);
  }
}

void filter_lines(const ImageView& in, const Taps* all, Index count, std::uint32_t* staged, std::uint32_t* out) {
  constexpr int kVectors = kLineWords / kLanes;
  const Index pitch = std::min(in.height, kLineWords), out_pitch = round_up(in.height, kLineWords);
  for (Index first = 0; first < in.height; first += kLineWords) {
    const Index lines = std::min(kLineWords, in.height - first);
    if (!in.has_padding) interleave_lines<3>(in, first, lines, pitch, staged);
    else if (lines < kLineWords) interleave_lines<4>(in, first, lines, pitch, staged);
    else interleave_lines<4>(in, first, kLineWords, pitch, staged);
    for (Index i = 0; i < count; ++i) {
      IntVec sums[kVectors][3] = {};
      const std::uint32_t* from = staged + all[i].start * pitch;
      for (const std::int32_t weight : all[i].weights) {
        LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
          IntVec words;
          std::memcpy(&words, from + v * kLanes, sizeof words);
          LIT_SHIFT_UNROLL for (int c = 0; c < 3; ++c) sums[v][c] += (words >> 8 * c & 255) * weight;
        }
        from += pitch;
      }
      LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
        IntVec words = {};
        LIT_SHIFT_UNROLL for (int c = 0; c < 3; ++c) {
          const IntVec level = (sums[v][c] + (1 << (kWeightPlaces - 1))) >> kWeightPlaces;
          words |= (level < 0 ? 0 : level > 255 ? 255 : level) << 8 * c;
        }
        std::memcpy(out + i * out_pitch + first + v * kLanes, &words, sizeof words);
      }
    }
  }
}
