// Dot products of one vector with a few rows, for the hashed head and for inference's classifier:
//   out[r] = sum_i w[i] * rows[r][i]
//
// Four rows share each load of w, and go along it four vectors at a time, while the next w is prefetched.

// Calls body(i, lanes, Int<vectors>) over a row: four vectors at a time, then single ones.
template <class Body>
LIT_SHIFT_INLINE void for_row_vectors(Index width, Body body) {
  Index i = 0;
  for (; i + 4 * kLanes <= width; i += 4 * kLanes) body(i, Unmasked(), Int<4>());
  for (; i < width; i += kLanes) body(i, Masked(width - i), Int<1>());
}

template <int kVectors>
LIT_SHIFT_INLINE void fetch(const float* p) {
  LIT_SHIFT_UNROLL for (int i = 0; i < kVectors * kLanes; i += 16) __builtin_prefetch(p + i, 0, 2);
}

void dots(const float* w, const float* next, const float* const* rows, Index count, Index width,
          float* out) {
  for_row_tiles<4>(count, [&](Index first, auto height) {
    constexpr int kRows = decltype(height)::value;
    Vec acc[kRows][2] = {};
    for_row_vectors(width, [&](Index i, auto lanes, auto vectors) LIT_SHIFT_LAMBDA {
      constexpr int kVectors = decltype(vectors)::value;
      fetch<kVectors>(next + i);
      LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Vec weight = lanes.load(w + i + v * kLanes);
        LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) {
          acc[r][v % 2] += weight * lanes.load(rows[first + r] + i + v * kLanes);
        }
      }
    });
    LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) {
      out[first + r] = sum_lanes(acc[r][0] + acc[r][1]);
    }
  });
}
