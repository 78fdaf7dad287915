// Words of four uint8 channels: how they are made, moved and pooled. network.h has the layout, and
// lit_shift/compiler/quantization.py the arithmetic. Every instruction set gives the same bytes.

typedef unsigned WordVec __attribute__((vector_size(kLanes * 4)));
typedef short ShortVec __attribute__((vector_size(kLanes * 4)));
typedef unsigned short UshortVec __attribute__((vector_size(kLanes * 4)));

LIT_SHIFT_INLINE IntVec load_words(const float* p) { return IntVec(Unmasked().load(p)); }
LIT_SHIFT_INLINE int word_at(const float* p) {
  int word;
  std::memcpy(&word, p, sizeof word);
  return word;
}
LIT_SHIFT_INLINE IntVec splat_word(const float* p) { return word_at(p) + IntVec{}; }
LIT_SHIFT_INLINE Vec to_float(IntVec v) { return __builtin_convertvector(v, Vec); }

// NaN becomes `low`.
LIT_SHIFT_INLINE Vec clamp(Vec v, float low, float high) {
  v = v > splat(low) ? v : splat(low);
  return v < splat(high) ? v : splat(high);
}

struct Int8Words {
  static constexpr int kChannels = 4;

  static LIT_SHIFT_INLINE Vec channel(Vec words, int i) { return to_float(IntVec(WordVec(words) >> 8 * i & 255)); }
  static LIT_SHIFT_INLINE Vec next_channels(Vec words, Vec next) {
    return Vec(WordVec(words) >> 8 | WordVec(next) << 24);
  }
  static LIT_SHIFT_INLINE Vec previous_channels(Vec previous, Vec words) {
    return Vec(WordVec(previous) >> 24 | WordVec(words) << 8);
  }

  // Rounds values within int32's range to even, and saturates them to [0, 255].
  static LIT_SHIFT_INLINE Vec join(const Vec (&v)[kChannels]) {
    // The packs leave 4 channels x 4 pixels in each 128 bits, which one shuffle transposes.
#if LIT_SHIFT_LANES == 16
    const __m512i low = _mm512_packs_epi32(_mm512_cvtps_epi32(v[0]), _mm512_cvtps_epi32(v[1]));
    const __m512i high = _mm512_packs_epi32(_mm512_cvtps_epi32(v[2]), _mm512_cvtps_epi32(v[3]));
    const __m512i order = _mm512_set4_epi32(0x0f0b0703, 0x0e0a0602, 0x0d090501, 0x0c080400);
    return Vec(_mm512_shuffle_epi8(_mm512_packus_epi16(low, high), order));
#elif LIT_SHIFT_LANES == 8
    const __m256i low = _mm256_packs_epi32(_mm256_cvtps_epi32(v[0]), _mm256_cvtps_epi32(v[1]));
    const __m256i high = _mm256_packs_epi32(_mm256_cvtps_epi32(v[2]), _mm256_cvtps_epi32(v[3]));
    const __m256i order = _mm256_broadcastsi128_si256(_mm_set_epi32(0x0f0b0703, 0x0e0a0602, 0x0d090501, 0x0c080400));
    return Vec(_mm256_shuffle_epi8(_mm256_packus_epi16(low, high), order));
#elif defined(__aarch64__)
    const auto halves = [&](int i) LIT_SHIFT_LAMBDA {
      return vqmovun_high_s32(vqmovun_s32(vcvtnq_s32_f32(v[i])), vcvtnq_s32_f32(v[i + 1]));
    };
    const uint8x16_t order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return Vec(vqtbl1q_u8(vqmovn_high_u16(vqmovn_u16(halves(0)), halves(2)), order));
#else
    // Adding 2^23 leaves the rounded value in a float's lowest bits.
    WordVec words = {};
    LIT_SHIFT_UNROLL for (int i = 0; i < kChannels; ++i) {
      words |= (WordVec(clamp(v[i], 0, 255) + 0x1p23f) & 255) << 8 * i;
    }
    return Vec(words);
#endif
  }
};

// A word's even channels, or its odd ones, in 16 bits each. Pooling sums both halves at once.
struct BytePairs {
  static constexpr int kChannels = 2;

  static LIT_SHIFT_INLINE IntVec splat(const float* word) { return splat_word(word); }
  static LIT_SHIFT_INLINE IntVec channel(Vec words, int i) {
    return IntVec(i ? UshortVec(words) >> 8 : UshortVec(words) & 255);
  }
  static LIT_SHIFT_INLINE Vec join(IntVec even, IntVec odd) { return Vec(WordVec(even) | WordVec(odd) << 8); }
};

LIT_SHIFT_INLINE IntVec ninth(IntVec pairs) { return IntVec((UshortVec(pairs) + 4) / 9); }

void quantize_rows(Rows rows, Index pixels, float scale, float zero_point, float* dst) {
  for (Index r = 0; r < rows.count; r += 4, dst += rows.pitch) {
    for (Index p = 0; p < pixels; p += kLanes) {
      Vec levels[4];
      LIT_SHIFT_UNROLL for (int i = 0; i < 4; ++i) {
        const Vec x = Unmasked().load(rows.first + std::min(r + i, rows.count - 1) * rows.pitch + p);
        levels[i] = clamp(x * scale, -zero_point, 255 - zero_point) + zero_point;
      }
      Unmasked().store(dst + p, Int8Words::join(levels));
    }
  }
}

bool has_nan(const float* values, Index count) {
  int found = 0;
  for (Index i = 0; i < count; ++i) found |= values[i] != values[i];
  return found;
}

// The GEMM's epilogue, on the sums of one word's channels at `at` in the result.
template <int kVectors>
LIT_SHIFT_INLINE void requantize(const PackedGemmArgs& args, const float* panel, const IntVec (&sums)[4][kVectors],
                                 Index at) {
  const float *scale = panel + 4, *residual_scale = panel + 8, *residual = args.residual;
  float* dst = args.dst + at;
  const auto store = [&](auto with_residual) LIT_SHIFT_LAMBDA {
    LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
      Vec levels[4], words = {};
      if (with_residual) words = Unmasked().load(residual + at + v * kLanes);
      LIT_SHIFT_UNROLL for (int c = 0; c < 4; ++c) {
        levels[c] = to_float(sums[c][v]);
        if (with_residual) levels[c] += Int8Words::channel(words, c) * residual_scale[c];
        levels[c] *= scale[c];
      }
      Unmasked().store(dst + v * kLanes, Int8Words::join(levels));
    }
  };
  if (residual) store(std::true_type());
  else store(std::false_type());
}
