// Look-up scoring; `Scan` has the formula.
//
// A section's 16 levels fit in a 128-bit register, so one byte shuffle looks up a whole vector of
// classes. A code's two look-ups add within a byte. The bytes then add as 16-bit lanes, once whole
// and once shifted down, from which the sums of the even and the odd bytes follow. A tile of
// samples shares each load of codes.

typedef std::uint8_t Bytes __attribute__((vector_size(kLanes * 4), aligned(1)));
typedef std::uint16_t Shorts __attribute__((vector_size(kLanes * 4)));
typedef unsigned Words __attribute__((vector_size(kLanes * 4)));
typedef int Scores __attribute__((vector_size(kLanes * 4), aligned(4)));

// Sums of this many bytes fit in 16 bits.
constexpr Index kScanSpan = 256;

LIT_SHIFT_INLINE Bytes look_up(const std::uint8_t* table, Bytes places) {
#if LIT_SHIFT_LANES == 16
  const __m512i all = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)table));
  return Bytes(_mm512_shuffle_epi8(all, __m512i(places)));
#elif LIT_SHIFT_LANES == 8
  const __m256i all = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table));
  return Bytes(_mm256_shuffle_epi8(all, __m256i(places)));
#elif defined(__clang__)
  Bytes found;
  LIT_SHIFT_UNROLL for (int i = 0; i < 16; ++i) found[i] = table[places[i]];
  return found;
#else
  return __builtin_shuffle(*reinterpret_cast<const Bytes*>(table), places);
#endif
}

// Sums in float64, so that the order of addition does not show in the float32 result.
Quantiser quantise(const float* x, Index n, std::uint8_t* levels) {
  const auto mean_of = [&](auto term) LIT_SHIFT_LAMBDA {
    Wide sums{};
    for_vectors(0, n, [&](Index i, auto lanes) LIT_SHIFT_LAMBDA {
      sums += __builtin_convertvector(lanes.keep(term(lanes.load(x + i))), Wide);
    });
    double sum = 0;
    for (int i = 0; i < kLanes; ++i) sum += sums[i];
    return float(sum / n);
  };
  const float mean = mean_of([&](Vec v) LIT_SHIFT_LAMBDA { return v; });
  const float deviation =
      mean_of([&](Vec v) LIT_SHIFT_LAMBDA { return Vec(Mask(v - mean) & 0x7fffffff); });

  Vec lows = splat(x[0]), highs = lows;
  for_vectors(0, n, [&](Index i, auto lanes) LIT_SHIFT_LAMBDA {
    const Vec v = lanes.keep(splat(1)) > 0 ? lanes.load(x + i) : splat(x[0]);
    lows = v < lows ? v : lows, highs = v > highs ? v : highs;
  });
  float least = x[0], most = x[0];
  for (int i = 0; i < kLanes; ++i) least = std::min(least, +lows[i]), most = std::max(most, +highs[i]);

  // Quantiser::level, a vector at a time.
  typedef std::uint8_t Narrow __attribute__((vector_size(kLanes)));
  const Quantiser q = Quantiser::fit(least, most, mean, deviation);
  for_vectors(0, n, [&](Index i, auto lanes) LIT_SHIFT_LAMBDA {
    Vec y = (lanes.load(x + i) - q.low) * q.scale;
    const Vec top = splat(kLevels - 1);
    y = y > 0 ? (y < top ? y : top) : Vec{};
    const Narrow bytes = __builtin_convertvector(__builtin_convertvector(y, Mask), Narrow);
    std::memcpy(levels + i, &bytes, kLanes);
  });
  return q;
}

LIT_SHIFT_INLINE Mask term(Vec y) {
  const Vec most = splat(kLargestTerm);
  y = y > -most ? y : -most;
  return __builtin_convertvector(y < most ? y : most, Mask);
}

// Quantiser::score of the classes from n on.
LIT_SHIFT_INLINE Mask score(const Scan& job, const Quantiser& q, Index n, Mask sums) {
  const Partial lanes(job.layout.rows - n);
  return term(__builtin_convertvector(sums - q.chance, Vec) * lanes.load(job.terms.gain + n)) +
         term(lanes.load(job.terms.prior + n) * q.scale);
}

// The classes 16*t + lane + i of a block, for t < 4 and i < kLanes, and the codes [begin, end).
template <int kSamples>
void scan_tile(const Scan& job, Index sample, Index block, Index lane, Index begin, Index end) {
  const Index per_row = job.layout.per_row, pitch = job.layout.blocks() * 64;
  const std::uint8_t* codes = job.codes + block * per_row * 64 + 4 * lane;
  const std::uint8_t* tables = job.tables + sample * per_row * 32;
  Shorts both[kSamples] = {}, odd[kSamples] = {};
  for (Index c = begin; c < end; ++c) {
    __builtin_prefetch(codes + (c + 32) * 64);
    const Bytes code = *reinterpret_cast<const Bytes*>(codes + c * 64);
    const Bytes low = code & 15, high = Bytes(Shorts(code) >> 4) & 15;
    LIT_SHIFT_UNROLL for (int s = 0; s < kSamples; ++s) {
      const std::uint8_t* table = tables + (s * per_row + c) * 32;
      const Shorts found = Shorts(look_up(table, low) + look_up(table + 16, high));
      both[s] += found, odd[s] += found >> 8;
    }
  }
  LIT_SHIFT_UNROLL for (int s = 0; s < kSamples; ++s) {
    const Words evens = Words(both[s] - (odd[s] << 8)), odds = Words(odd[s]);
    const Words sums[4] = {evens & 0xffff, odds & 0xffff, evens >> 16, odds >> 16};
    LIT_SHIFT_UNROLL for (int t = 0; t < 4; ++t) {
      const Index n = block * 64 + 16 * t + lane;
      Scores* out = reinterpret_cast<Scores*>(job.scores + (sample + s) * pitch + n);
      const Mask total = Mask(sums[t]) + (begin ? Mask(*out) : Mask{});
      *out = end == per_row ? score(job, job.quantisers[sample + s], n, total) : total;
    }
  }
}

void scan(const Scan& job) {
  const Index per_row = job.layout.per_row;
  for (Index block = job.first; block < job.last; ++block)
    for (Index begin = 0; begin < per_row; begin += kScanSpan)
      for (Index lane = 0; lane < 16; lane += kLanes)
        for_row_tiles<4>(job.samples, [&](Index sample, auto samples) {
          const Index end = std::min(begin + kScanSpan, per_row);
          scan_tile<decltype(samples)::value>(job, sample, block, lane, begin, end);
        });
}
