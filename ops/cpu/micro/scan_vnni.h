// scan.h's sums, on its layouts, in half the instructions, for processors with AVX-512 VBMI and VNNI.
//
// A block's codes are first unpacked, so that each 32-bit lane has one class's winners in four sections.
// Those sections' four look-up tables fill a register. One byte permutation then looks them up for 16
// classes, and one dot product with ones adds them to the classes' sums. Unpacking pays only when
// several samples share it.

#define LIT_SHIFT_VNNI __attribute__((target(LIT_SHIFT_TARGET ",avx512vbmi,avx512vnni")))

constexpr Index kUnpackedCodePairs = 32, kMinVnniSamples = 4;

bool has_vnni() {
  static const bool has = __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vnni");
  return has;
}

// Byte k of lane j of out[t] is 16*k plus the winner of class 16*t + j in section k of these codes.
LIT_SHIFT_VNNI inline void unpack_winners(__m512i first, __m512i second, __m512i* out) {
  const __m512i halves[2] = {_mm512_mask_blend_epi16(0xaaaaaaaa, first, _mm512_slli_epi32(second, 16)),
                             _mm512_mask_blend_epi16(0xaaaaaaaa, _mm512_srli_epi32(first, 16), second)};
  LIT_SHIFT_UNROLL for (int t = 0; t < 4; ++t) {
    const __m512i shifts = _mm512_set1_epi64(0x3430242014100400 + t % 2 * 0x0808080808080808);
    out[t] = __m512i((UintVec(_mm512_multishift_epi64_epi8(shifts, halves[t / 2])) & 0x0f0f0f0f) |
                     0x30201000);
  }
}

// The samples are taken in fours, so the tables and sums of a few more are read and written.
LIT_SHIFT_VNNI void add_levels_vnni(const ScanArgs& args, const std::uint8_t* codes, BlockSums sums) {
  const Index codes_per_row = args.layout.codes_per_row, pairs = ceil_div(codes_per_row, 2);
  const __m512i ones = _mm512_set1_epi8(1);
  __m512i winners[kUnpackedCodePairs][4];
  for (Index begin = 0; begin < pairs; begin += kUnpackedCodePairs) {
    const Index count = std::min(kUnpackedCodePairs, pairs - begin);
    for (Index p = 0; p < count; ++p) {
      // Past the last code, any winner will do: its levels are zero.
      const Index c = 2 * (begin + p), next = std::min(c + 1, codes_per_row - 1);
      __builtin_prefetch(codes + (c + 64) * 64), __builtin_prefetch(codes + (c + 65) * 64);
      unpack_winners(_mm512_loadu_si512(codes + c * 64), _mm512_loadu_si512(codes + next * 64),
                     winners[p]);
    }
    for (Index first = 0; first < args.samples; first += 4) {
      __m512i acc[4][4];
      LIT_SHIFT_UNROLL for (int n = 0; n < 16; ++n) {
        acc[n / 4][n % 4] = begin ? _mm512_load_si512(sums[first + n / 4] + n % 4 * 16) : __m512i{};
      }
      for (Index p = 0; p < count; ++p) {
        LIT_SHIFT_UNROLL for (int s = 0; s < 4; ++s) {
          const __m512i lut = _mm512_load_si512(args.luts + lut_offset(first + s, 4 * (begin + p)));
          LIT_SHIFT_UNROLL for (int t = 0; t < 4; ++t) {
            // With the intrinsic, g++ 12 copies every accumulator twice.
            asm("vpdpbusd %2, %1, %0"
                : "+v"(acc[s][t])
                : "v"(_mm512_permutexvar_epi8(winners[p][t], lut)), "v"(ones));
          }
        }
      }
      LIT_SHIFT_UNROLL for (int n = 0; n < 16; ++n)
          _mm512_store_si512(sums[first + n / 4] + n % 4 * 16, acc[n / 4][n % 4]);
    }
  }
}
