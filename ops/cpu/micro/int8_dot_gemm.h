// The int8 GEMM for processors that add four byte products to a 32-bit sum in one instruction, without
// saturating: AVX-512 VNNI, and ARM's dot products. network.h has its formula.
//
// Tiling. Pixels run along the lanes, and a tile of 4 channels x 4 vectors keeps its sums in registers.
// The panels of weights are one stream. A 7x7 map is three AVX-512 vectors and one pixel, whose channels
// run along the lanes, as in packed_gemm.h.
//
// ARM multiplies signed bytes only. So it takes x - 128, and a further sum, with the channels along the
// lanes, gives the -128 * sum(w) that this added.

typedef int IntVec4 __attribute__((vector_size(16)));

template <class Four = IntVec4>
LIT_SHIFT_INLINE Four load_four(const float* p) {
  Four words;
  std::memcpy(&words, p, sizeof words);
  return words;
}

#if defined(__aarch64__)
constexpr bool kSignedInputs = true;

// In assembly, because compilers differ in how a single function is allowed the intrinsic.
template <int kChannel>
LIT_SHIFT_INLINE void add_dots(IntVec& sums, IntVec x, const float* w) {
  asm(".arch armv8.2-a+dotprod\nsdot %0.4s, %1.16b, %2.4b[%3]" : "+w"(sums) : "w"(x), "w"(load_words(w)), "n"(kChannel));
}
LIT_SHIFT_INLINE void add_dots_by_channel(IntVec& sums, IntVec x, const float* w) {
  asm(".arch armv8.2-a+dotprod\nsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(x), "w"(load_words(w)));
}
#else
constexpr bool kSignedInputs = false;

// With the intrinsic, g++ 12 copies every accumulator twice.
template <class Words>
LIT_SHIFT_INLINE void vpdpbusd(Words& sums, Words x, Words w) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(x), "v"(w));
}

template <int kChannel>
LIT_SHIFT_INLINE void add_dots(IntVec& sums, IntVec x, const float* w) {
  vpdpbusd(sums, x, splat_word(w + kChannel));
}
LIT_SHIFT_INLINE void add_dots_by_channel(IntVec4& sums, IntVec4 x, const float* w) { vpdpbusd(sums, x, load_four(w)); }

// `requantize` for one pixel, whose channels run along the lanes.
LIT_SHIFT_INLINE void requantize_pixel(const PackedGemmArgs& args, const float* panel, IntVec4 sums, Index at) {
  Vec4 levels = _mm_cvtepi32_ps(__m128i(sums));
  if (args.residual)
    levels += _mm_cvtepi32_ps(_mm_cvtepu8_epi32(_mm_loadu_si32(args.residual + at))) * load_four<Vec4>(panel + 8);
  const __m128i rounded = _mm_cvtps_epi32(levels * load_four<Vec4>(panel + 4));
  const __m128i halves = _mm_packs_epi32(rounded, rounded);
  _mm_storeu_si32(args.dst + at, _mm_packus_epi16(halves, halves));
}
#endif

template <int kVectors, bool kOddPixel = false>
__attribute__((noinline)) void dot_channels(const PackedGemmArgs& given, Index p) {
  const PackedGemmArgs args = given;  // which no store can change
  constexpr int kWhole = kVectors - kOddPixel;
  constexpr int kSignBits = int(0x80808080);
  const float* w = args.weights;
  for (Index row = 0; row < args.channels / 4; ++row) {
    const float* panel = w;
    IntVec sums[4][kWhole];
    IntVec4 by_channel = kOddPixel ? load_four(panel) : IntVec4{};
    LIT_SHIFT_UNROLL for (int n = 0; n < 4 * kWhole; ++n) sums[n % 4][n / 4] = splat_word(panel + n % 4);
    w += 4 * kInt8HeaderWords;
    const Rows* source = args.sources;
    do {
      const Index pitch = source->pitch;
      const float *from = source->first + p, *const end = w + 4 * source->count;
      do {
        __builtin_prefetch(w + kWeightsAhead);
        LIT_SHIFT_UNROLL for (int v = 0; v < kWhole; ++v) {
          IntVec x = load_words(from + v * kLanes);
          if (kSignedInputs) x ^= kSignBits;
          add_dots<0>(sums[0][v], x, w), add_dots<1>(sums[1][v], x, w);
          add_dots<2>(sums[2][v], x, w), add_dots<3>(sums[3][v], x, w);
        }
        if constexpr (kOddPixel) add_dots_by_channel(by_channel, word_at(from + kWhole * kLanes) + IntVec4{}, w);
        if (kSignedInputs) add_dots_by_channel(by_channel, kSignBits + IntVec4{}, w);
        from += pitch;
      } while ((w += 4) != end);
    } while (++source != args.sources + args.source_count);
    if constexpr (kSignedInputs) {
      LIT_SHIFT_UNROLL for (int n = 0; n < 4 * kWhole; ++n) {
        sums[n % 4][n / 4] = IntVec(WordVec(sums[n % 4][n / 4]) - unsigned(by_channel[n % 4]));
      }
    }
    const Index at = row * args.dst_pitch + p;
    requantize(args, panel, sums, at);
#if !defined(__aarch64__)
    if (kOddPixel) requantize_pixel(args, panel, by_channel, at + kWhole * kLanes);
#endif
  }
}

void int8_gemm(const PackedGemmArgs& args) {
  for (Index p = 0, left = ceil_div(args.pixels, kLanes); left;) {
    if constexpr (!kSignedInputs)
      if (args.pixels - p == 3 * kLanes + 1) return dot_channels<4, true>(args, p);
    // A tile of one vector has too few sums to hide their latency.
    const Index width = left == 5 ? 3 : std::min<Index>(left, 4);
    with_constant<4, 1>(width, [&](auto vectors) LIT_SHIFT_LAMBDA { dot_channels<decltype(vectors)::value>(args, p); });
    p += width * kLanes, left -= width;
  }
}
