// A map's 32-bit word as one float32 channel, or two bfloat16 ones. network.h has the layout.

LIT_SHIFT_INLINE Vec ninth(Vec sum) { return sum * (1.0f / 9); }

struct Float32Words {
  static constexpr int kChannels = 1;

  static LIT_SHIFT_INLINE Vec add_product(Vec sum, Vec w, Vec x) { return sum + w * x; }
  static LIT_SHIFT_INLINE Vec channel(Vec words, int) { return words; }
  static LIT_SHIFT_INLINE Vec join(Vec first, Vec) { return first; }
  // The words that start one channel after `words`, or one before.
  static LIT_SHIFT_INLINE Vec next_channels(Vec, Vec next) { return next; }
  static LIT_SHIFT_INLINE Vec previous_channels(Vec previous, Vec) { return previous; }
};

#if defined(LIT_SHIFT_BFLOAT16)
struct Bfloat16Words {
  static constexpr int kChannels = 2;
  typedef unsigned Bits __attribute__((vector_size(64)));
  typedef short Halves __attribute__((vector_size(64)));

  static LIT_SHIFT_INLINE Vec add_product(Vec sum, Vec w, Vec x) {
    return _mm512_dpbf16_ps(sum, __m512bh(x), __m512bh(w));
  }
  static LIT_SHIFT_INLINE Vec channel(Vec words, int i) {
    return Vec(i ? Bits(words) & 0xffff0000 : Bits(words) << 16);
  }
  static LIT_SHIFT_INLINE Vec join(Vec first, Vec second) {
    const Halves zip = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                        8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    return Vec(_mm512_permutexvar_epi16(__m512i(zip), __m512i(_mm512_cvtne2ps_pbh(second, first))));
  }
  static LIT_SHIFT_INLINE Vec next_channels(Vec words, Vec next) {
    return Vec(Bits(words) >> 16 | Bits(next) << 16);
  }
  static LIT_SHIFT_INLINE Vec previous_channels(Vec previous, Vec words) { return next_channels(previous, words); }
};
#endif
