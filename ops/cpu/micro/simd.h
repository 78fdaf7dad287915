// Vectors of LIT_SHIFT_LANES floats. Included by instantiate.h, inside its namespace.

#define LIT_SHIFT_INLINE inline __attribute__((always_inline))
#define LIT_SHIFT_LAMBDA __attribute__((always_inline))
#define LIT_SHIFT_UNROLL _Pragma("GCC unroll 16")

constexpr int kLanes = LIT_SHIFT_LANES;
constexpr int kRegisters = kLanes == 16 ? 32 : 16;

// Sums along a row go to float64 after this many floats, so their error does not grow with it.
constexpr Index kFloat32Span = 1024;

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef float UnalignedVec __attribute__((vector_size(kLanes * 4), aligned(4)));
typedef double DoubleVec __attribute__((vector_size(kLanes * 8)));
typedef int IntVec __attribute__((vector_size(kLanes * 4)));
typedef float Vec4 __attribute__((vector_size(16)));

template <int N>
using Int = std::integral_constant<int, N>;

LIT_SHIFT_INLINE Vec splat(float x) { return x - Vec{}; }

// Both let NaN through, as torch's ReLU and its gradient do.
LIT_SHIFT_INLINE Vec relu_backward(Vec v, Vec relu_out) { return relu_out <= Vec{} ? Vec{} : v; }
LIT_SHIFT_INLINE Vec at_least(Vec floor, Vec v) { return floor > v ? floor : v; }
#if LIT_SHIFT_LANES == 8  // where GCC would compare and mask
LIT_SHIFT_INLINE Vec relu(Vec v) { return _mm256_max_ps(Vec{}, v); }
#elif LIT_SHIFT_LANES == 16
LIT_SHIFT_INLINE Vec relu(Vec v) { return _mm512_max_ps(Vec{}, v); }
#else
LIT_SHIFT_INLINE Vec relu(Vec v) { return at_least(Vec{}, v); }
#endif
// With this floor, a ReLU that may be left out costs no branch.
LIT_SHIFT_INLINE Vec floor_of(bool relu) { return Vec{} + (relu ? 0 : -__builtin_inff()); }

// Access to a whole vector.
struct Unmasked {
  Unmasked() = default;
  LIT_SHIFT_INLINE explicit Unmasked(Index) {}
  LIT_SHIFT_INLINE Vec load(const float* p) const {
    return *reinterpret_cast<const UnalignedVec*>(p);
  }
  LIT_SHIFT_INLINE void store(float* p, Vec v) const { *reinterpret_cast<UnalignedVec*>(p) = v; }
  LIT_SHIFT_INLINE Vec zero_rest(Vec v) const { return v; }
};

// Access to a vector's first `count` lanes, or all if it has fewer. The others load as zero, and
// their memory is never touched.
struct Masked {
  Masked() = default;
#if LIT_SHIFT_LANES == 16
  __mmask16 mask;
  LIT_SHIFT_INLINE explicit Masked(Index count)
      : mask((1u << std::clamp<Index>(count, 0, 16)) - 1) {}
  LIT_SHIFT_INLINE Vec load(const float* p) const { return _mm512_maskz_loadu_ps(mask, p); }
  LIT_SHIFT_INLINE void store(float* p, Vec v) const { _mm512_mask_storeu_ps(p, mask, v); }
  LIT_SHIFT_INLINE Vec zero_rest(Vec v) const { return _mm512_maskz_mov_ps(mask, v); }
#elif LIT_SHIFT_LANES == 8
  IntVec mask;
  LIT_SHIFT_INLINE explicit Masked(Index count)
      : mask(IntVec{0, 1, 2, 3, 4, 5, 6, 7} < int(std::clamp<Index>(count, 0, 8))) {}
  LIT_SHIFT_INLINE Vec load(const float* p) const { return _mm256_maskload_ps(p, __m256i(mask)); }
  LIT_SHIFT_INLINE void store(float* p, Vec v) const { _mm256_maskstore_ps(p, __m256i(mask), v); }
  LIT_SHIFT_INLINE Vec zero_rest(Vec v) const { return Vec(IntVec(v) & mask); }
#else
  int n;
  LIT_SHIFT_INLINE explicit Masked(Index count) : n(std::clamp<Index>(count, 0, 4)) {}
  LIT_SHIFT_INLINE Vec load(const float* p) const {
    return Vec{n > 0 ? p[0] : 0, n > 1 ? p[1] : 0, n > 2 ? p[2] : 0, n > 3 ? p[3] : 0};
  }
  LIT_SHIFT_INLINE void store(float* p, Vec v) const {
    for (int i = 0; i < n; ++i) p[i] = v[i];
  }
  LIT_SHIFT_INLINE Vec zero_rest(Vec v) const { return Vec(IntVec(v) & (IntVec{0, 1, 2, 3} < n)); }
#endif
};

// Calls body(i, lanes) for each vector of [begin, end).
template <class Body>
LIT_SHIFT_INLINE void for_vectors(Index begin, Index end, Body body) {
  Index i = begin;
  for (; i + kLanes <= end; i += kLanes) body(i, Unmasked());
  if (i < end) body(i, Masked(end - i));
}

// Calls body(first, Int<height>) for tiles of at most kMax rows that cover [0, rows).
template <int kMax, class Body>
LIT_SHIFT_INLINE void for_row_tiles(Index rows, Body body) {
  Index i = 0;
  // Eight rows run faster as 4 + 4 than as 6 + 2.
  for (; rows - i >= kMax && !(kMax == 6 && rows - i == 8); i += kMax) body(i, Int<kMax>());
  if constexpr (kMax > 4)
    for (; rows - i >= 4; i += 4) body(i, Int<4>());
  if (rows - i >= 2) body(i, Int<2>()), i += 2;
  if (i < rows) body(i, Int<1>());
}

// {sum of a, sum of b, sum of c, sum of d}
LIT_SHIFT_INLINE Vec4 sum_four(Vec a, Vec b, Vec c, Vec d) {
#if LIT_SHIFT_LANES == 16
  const Vec ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  const Vec cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
  const Vec all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
  const __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
#elif LIT_SHIFT_LANES == 8
  const __m256 all = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
  return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
#else
  return (Vec4{a[0], b[0], c[0], d[0]} + Vec4{a[1], b[1], c[1], d[1]}) +
         (Vec4{a[2], b[2], c[2], d[2]} + Vec4{a[3], b[3], c[3], d[3]});
#endif
}

LIT_SHIFT_INLINE float sum_lanes(Vec v) {
#if LIT_SHIFT_LANES == 16
  return _mm512_reduce_add_ps(v);
#else
  return sum_four(v, v, v, v)[0];
#endif
}
