// Winner-take-all hashing of 16 rows:
//   out[s][r] = argmax over e of (rows[r] - centre)[coordinates[s][e]]
//
// Layout and tiling. A window's coordinates are scattered, and gathers are slow. So the rows are first
// transposed into [width, lanes]: each lane is a row, and a coordinate is one plain load for all of them.

// The lanes of the low or high halves of a and b, in turn.
template <bool kHigh>
LIT_SHIFT_INLINE Vec zip(Vec a, Vec b) {
#if LIT_SHIFT_LANES == 16
  const IntVec order = IntVec{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23} + 8 * kHigh;
  return _mm512_permutex2var_ps(a, __m512i(order), b);
#elif LIT_SHIFT_LANES == 8
  constexpr int kHalves = kHigh ? 0x31 : 0x20;
  return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), kHalves);
#else
  return Vec{a[2 * kHigh], b[2 * kHigh], a[2 * kHigh + 1], b[2 * kHigh + 1]};
#endif
}

template <int kRounds = __builtin_ctz(kLanes)>
LIT_SHIFT_INLINE void transpose(const Vec* in, Vec* out) {
  Vec next[kLanes];
  LIT_SHIFT_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
    next[2 * i] = zip<false>(in[i], in[i + kLanes / 2]);
    next[2 * i + 1] = zip<true>(in[i], in[i + kLanes / 2]);
  }
  if constexpr (kRounds > 1) {
    transpose<kRounds - 1>(next, out);
  } else {
    LIT_SHIFT_UNROLL for (int i = 0; i < kLanes; ++i) out[i] = next[i];
  }
}

template <bool kAbstain>
void compare_windows(const HashWindows& windows, const Vec* columns, std::uint8_t* out) {
  typedef std::uint8_t ByteLanes __attribute__((vector_size(kLanes)));
  const std::int32_t* coordinate = windows.coordinates;
  for (Index s = 0; s < windows.sections; ++s) {
    Vec best = splat(-__builtin_inff()), worst = -best;
    IntVec winner{}, place{};
    for (Index e = 0; e < windows.window; ++e, place += 1) {
      const Vec v = columns[*coordinate++];
      winner = v > best ? place : winner;
      best = v > best ? v : best;
      if constexpr (kAbstain) worst = v < worst ? v : worst;
    }
    if constexpr (kAbstain) winner = worst < best ? winner : IntVec{} + int(kNoWinner);
    const ByteLanes bytes = __builtin_convertvector(winner, ByteLanes);
    std::memcpy(out + s * kHashRows, &bytes, kLanes);
  }
}

void window_argmax(const ArgmaxArgs& args) {
  Vec* columns = reinterpret_cast<Vec*>(args.scratch);
  for (Index first = 0; first < kHashRows; first += kLanes) {
    DoubleVec squares[2] = {};
    for_vectors(0, args.windows.width, [&](Index i, auto lanes) LIT_SHIFT_LAMBDA {
      const Vec centre = args.centre ? lanes.load(args.centre + i) : Vec{};
      Vec tile[kLanes];
      LIT_SHIFT_UNROLL for (int r = 0; r < kLanes; ++r) {
        __builtin_prefetch(args.rows[first + r] + i + 64);
        tile[r] = lanes.load(args.rows[first + r] + i) - centre;
      }
      transpose(tile, columns + i);
      if (!args.squares) return;
      LIT_SHIFT_UNROLL for (int c = 0; c < kLanes; ++c) {
        squares[c % 2] += __builtin_convertvector(columns[i + c] * columns[i + c], DoubleVec);
      }
    });
    for (int r = 0; args.squares && r < kLanes; ++r) args.squares[first + r] = squares[0][r] + squares[1][r];
    if (args.abstain) compare_windows<true>(args.windows, columns, args.out + first);
    else compare_windows<false>(args.windows, columns, args.out + first);
  }
}
