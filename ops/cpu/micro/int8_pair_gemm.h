// The int8 GEMM for processors without byte dot products. network.h has its formula.
//
// AVX2's byte multiply-add saturates at 16 bits, so it is not used. Both operands are widened to 16
// bits, and each step adds two exact products to a 32-bit sum: a word's even channels, then its odd ones.
//
// Tiling. A block of pixels is widened once, into the order in which the tiles read it. Each panel of
// weights is then widened once for the block. So the inner loop, on 4 channels x 2 vectors, has only
// aligned loads and arithmetic, and the weights stay 8 bits wide in memory.

constexpr Index kWidenedWords = 4096, kMinBlockPixels = 64;

LIT_SHIFT_INLINE IntVec add_pair_products(IntVec sum, IntVec x, IntVec w) {
#if LIT_SHIFT_LANES == 8
  sum = IntVec(_mm256_add_epi32(__m256i(sum), _mm256_madd_epi16(__m256i(x), __m256i(w))));
  asm("" : "+x"(sum));  // or the compiler regroups the sums, and runs out of registers
  return sum;
#else
  const ShortVec products = ShortVec(x) * ShortVec(w);  // 255 * 128 fits
#if defined(__aarch64__)
  return vpadalq_s16(sum, products);
#else
  return IntVec(WordVec(sum) + WordVec((IntVec(products) >> 16) + (IntVec(WordVec(products) << 16) >> 16)));
#endif
#endif
}

// [row][even, odd][kVectors] vectors, from pixel p on.
template <int kVectors>
LIT_SHIFT_INLINE void widen_pixels(const PackedGemmArgs& args, Index p, float* to) {
  for (const Rows* source = args.sources; source != args.sources + args.source_count; ++source) {
    const Rows rows = *source;
    for (Index r = 0; r < rows.count; ++r, to += 2 * kVectors * kLanes) {
      LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Vec words = Unmasked().load(rows.first + r * rows.pitch + p + v * kLanes);
        Unmasked().store(to + v * kLanes, Vec(BytePairs::channel(words, 0)));
        Unmasked().store(to + (kVectors + v) * kLanes, Vec(BytePairs::channel(words, 1)));
      }
    }
  }
}

// [row][even, odd][4 channels] words.
LIT_SHIFT_INLINE void widen_weights(const float* weights, Index depth, float* to) {
  for (Index k = 0; k < depth; ++k, weights += 4, to += 8) {
    __builtin_prefetch(weights + kWeightsAhead);
    typedef short Shorts __attribute__((vector_size(16)));
    typedef unsigned short Ushorts __attribute__((vector_size(16)));
    Shorts bytes;
    std::memcpy(&bytes, weights, sizeof bytes);
    const Shorts even = Shorts(Ushorts(bytes) << 8) >> 8, odd = bytes >> 8;
    std::memcpy(to, &even, sizeof even);
    std::memcpy(to + 4, &odd, sizeof odd);
  }
}

template <int kVectors>
LIT_SHIFT_INLINE void pair_tile(const PackedGemmArgs& args, const float* panel, const float* w, const float* x,
                                Index depth, Index at) {
  IntVec sums[4][kVectors];
  LIT_SHIFT_UNROLL for (int n = 0; n < 4 * kVectors; ++n) sums[n % 4][n / 4] = splat_word(panel + n % 4);
  const float* const end = w + 8 * depth;
  do {
    LIT_SHIFT_UNROLL for (int half = 0; half < 2; ++half, w += 4, x += kVectors * kLanes) {
      LIT_SHIFT_UNROLL for (int c = 0; c < 4; ++c) {
        LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[c][v] = add_pair_products(sums[c][v], load_words(x + v * kLanes), splat_word(w + c));
        }
      }
    }
  } while (w != end);
  requantize(args, panel, sums, at);
}

#if LIT_SHIFT_LANES == 8
// The last pixel of a 7x7 map. A widened row of weights is one vector, so the channels run along the lanes.
LIT_SHIFT_INLINE void pair_pixel(const PackedGemmArgs& args, const float* panel, const float* w, const float* x,
                                 Index depth, Index at) {
  IntVec halves = {}, sums[4][1];
  for (Index k = 0; k < depth; ++k, w += kLanes, x += 2 * kLanes) {
    const __m256i even_and_odd = _mm256_blend_epi32(__m256i(splat_word(x)), __m256i(splat_word(x + kLanes)), 0xf0);
    halves = add_pair_products(halves, IntVec(even_and_odd), load_words(w));
  }
  LIT_SHIFT_UNROLL for (int c = 0; c < 4; ++c) sums[c][0] = splat_word(panel + c) + halves[c] + halves[4 + c];
  requantize(args, panel, sums, at);
}
#endif

void int8_gemm(const PackedGemmArgs& given) {
  const PackedGemmArgs args = given;  // which no store can change
  constexpr Index kTile = 2 * kLanes;
  const Index depth = args.depth(), pixels = round_up(args.pixels, kLanes);
  const Index blocks = ceil_div(pixels, std::max(kWidenedWords / (2 * depth), kMinBlockPixels));
  const Index block = round_up(ceil_div(pixels, blocks), kTile);
  float *const x = args.scratch, *const w = x + 2 * depth * block;
  for (Index first = 0; first < pixels; first += block) {
    const Index count = std::min(block, pixels - first), whole = count / kTile * kTile;
    for (Index p = 0; p < whole; p += kTile) widen_pixels<2>(args, first + p, x + 2 * depth * p);
    if (whole < count) widen_pixels<1>(args, first + whole, x + 2 * depth * whole);
    const float* panel = args.weights;
    for (Index row = 0; row < args.channels / 4; ++row, panel += 4 * (kInt8HeaderWords + depth)) {
      widen_weights(panel + 4 * kInt8HeaderWords, depth, w);
      const Index at = row * args.dst_pitch + first;
      for (Index p = 0; p < whole; p += kTile) pair_tile<2>(args, panel, w, x + 2 * depth * p, depth, at + p);
#if LIT_SHIFT_LANES == 8
      if (first + whole + 1 == args.pixels) {
        pair_pixel(args, panel, w, x + 2 * depth * whole, depth, at + whole);
        continue;
      }
#endif
      if (whole < count) pair_tile<1>(args, panel, w, x + 2 * depth * whole, depth, at + whole);
    }
  }
}
