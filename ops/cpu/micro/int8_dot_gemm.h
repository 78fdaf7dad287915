// The int8 GEMM for processors that add four byte products to a 32-bit sum in one instruction, without
// saturating: AVX-512 VNNI, and ARM's dot products. network.h has its formula.
//
// Tiling. Pixels run along the lanes, and a tile of 4 channels x 4 vectors keeps its sums in registers.
// The panels of weights are one stream. A 7x7 map is three AVX-512 vectors and one pixel, whose channels
// run along the lanes, as in packed_gemm.h.
//
// ARM multiplies signed bytes only. So it takes x - 128, and a further sum, with the channels along the
// lanes, gives the -128 * sum(w) that this added.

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
LIT_SHIFT_INLINE void vpdpbusd(IntVec& sums, IntVec x, IntVec w) { asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(x), "v"(w)); }

template <int kChannel>
LIT_SHIFT_INLINE void add_dots(IntVec& sums, IntVec x, const float* w) {
  vpdpbusd(sums, x, splat_word(w + kChannel));
}
LIT_SHIFT_INLINE void add_dots_by_channel(IntVec& sums, IntVec x, const float* w) { vpdpbusd(sums, x, load_words(w)); }
#endif

template <int kVectors, bool kOddPixel = false>
__attribute__((noinline)) void dot_channels(const PackedGemmArgs& given, Index p) {
  const PackedGemmArgs args = given;  // which no store can change
  constexpr int kWhole = kVectors - kOddPixel;
  const IntVec sign_bits = IntVec(0x80808080 + WordVec{});
  const float* w = args.weights;
  for (Index row = 0; row < args.channels / 4; ++row) {
    const float* panel = w;
    IntVec sums[4][kVectors], by_channel = {};
    LIT_SHIFT_UNROLL for (int n = 0; n < 4 * kVectors; ++n) sums[n % 4][n / 4] = splat_word(panel + n % 4);
    w += 4 * kInt8HeaderWords;
    const Rows* source = args.sources;
    do {
      const Index pitch = source->pitch;
      const float *from = source->first + p, *const end = w + 4 * source->count;
      do {
        __builtin_prefetch(w + kWeightsAhead);
        LIT_SHIFT_UNROLL for (int v = 0; v < kWhole; ++v) {
          IntVec x = load_words(from + v * kLanes);
          if (kSignedInputs) x ^= sign_bits;
          add_dots<0>(sums[0][v], x, w), add_dots<1>(sums[1][v], x, w);
          add_dots<2>(sums[2][v], x, w), add_dots<3>(sums[3][v], x, w);
        }
        if (kOddPixel) add_dots_by_channel(by_channel, splat_word(from + kWhole * kLanes), w);
        if (kSignedInputs) add_dots_by_channel(by_channel, sign_bits, w);
        from += pitch;
      } while ((w += 4) != end);
    } while (++source != args.sources + args.source_count);
    LIT_SHIFT_UNROLL for (int c = 0; c < 4; ++c) {
      LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
        if (kSignedInputs) sums[c][v] = IntVec(WordVec(sums[c][v]) - unsigned(by_channel[c]));
        if (v == kWhole) sums[c][v] = IntVec(WordVec(sums[c][v]) + unsigned(by_channel[c]));
      }
    }
    requantize(args, panel, sums, row * args.dst_pitch + p);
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
