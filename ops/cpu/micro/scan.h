// Look-up scoring; `Scan` has the formula.
//
// A section's 16 levels fit in a 128-bit register, so one byte shuffle looks up a whole vector of
// classes. A code's two look-ups add within a byte. The bytes then add as 16-bit lanes, once whole
// and once shifted down, from which the sums of the even and the odd bytes follow. A tile of
// samples shares each load of codes. A block's scores go straight to the samples' shortlists.

typedef std::uint8_t Bytes __attribute__((vector_size(kLanes * 4), aligned(1)));
typedef std::uint16_t Shorts __attribute__((vector_size(kLanes * 4)));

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
Quantiser quantise(const float* x, Index n, bool absolute, std::uint8_t* levels) {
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
  const Quantiser q = Quantiser::fit(least, most, mean, deviation, absolute);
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
#if LIT_SHIFT_LANES == 16  // g++ would compare and blend
  y = _mm512_min_ps(_mm512_max_ps(y, -most), most);
#elif LIT_SHIFT_LANES == 8
  y = _mm256_min_ps(_mm256_max_ps(y, -most), most);
#else
  y = y > -most ? y : -most, y = y < most ? y : most;
#endif
  return __builtin_convertvector(y, Mask);
}

// Adds to sums[s][16*t + lane + i], for t < 4 and i < kLanes, over a block's codes [begin, end).
template <int kSamples>
LIT_SHIFT_INLINE void add_levels(const std::uint8_t* codes, const std::uint8_t* tables, Index lane,
                                 Index begin, Index end, BlockSums sums) {
  Shorts both[kSamples] = {}, odd[kSamples] = {};
  for (Index c = begin; c < end; ++c) {
    __builtin_prefetch(codes + (c + 32) * 64);
    const Bytes code = *reinterpret_cast<const Bytes*>(codes + c * 64 + 4 * lane);
    const Bytes low = code & 15, high = Bytes(Shorts(code) >> 4) & 15;
    LIT_SHIFT_UNROLL for (int s = 0; s < kSamples; ++s) {
      const std::uint8_t* table = tables + table_offset(s, 2 * c);
      const Shorts found = Shorts(look_up(table, low) + look_up(table + 16, high));
      both[s] += found, odd[s] += found >> 8;
    }
  }
  LIT_SHIFT_UNROLL for (int s = 0; s < kSamples; ++s) {
    const Words evens = Words(both[s] - (odd[s] << 8)), odds = Words(odd[s]);
    const Words parts[4] = {evens & 0xffff, odds & 0xffff, evens >> 16, odds >> 16};
    LIT_SHIFT_UNROLL for (int t = 0; t < 4; ++t) {
      std::int32_t* out = sums[s] + 16 * t + lane;
      store_scores(out, begin ? Mask(parts[t]) + load_scores(out) : Mask(parts[t]));
    }
  }
}

// Offers a block's classes to the samples' lists, by Quantiser::score of their sums.
template <bool kSampling>
LIT_SHIFT_INLINE void offer_block(const Scan& job, Index block, BlockSums sums) {
  constexpr int kVectors = 4;
  for (Index first = 0; first < CodeLayout::kBlock; first += kVectors * kLanes) {
    const Index n = block * CodeLayout::kBlock + first;
    Vec gains[kVectors], priors[kVectors];
    Words hashes[kVectors];
    unsigned present[kVectors];
    LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Index at = n + v * kLanes;
      const Partial lanes(job.layout.rows - at);
      gains[v] = lanes.load(job.terms.gain + at), priors[v] = lanes.load(job.terms.prior + at);
      hashes[v] = odd_hashes(counting_from(at)), present[v] = first_lanes(job.layout.rows - at);
    }
    for (Index s = 0; s < job.samples; ++s) {
      const Quantiser& q = job.quantisers[s];
      Shortlist& list = job.lists[s];
      Mask scores[kVectors];
      unsigned bits[kVectors], any = 0;
      LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Mask lead = load_scores(sums[s] + first + v * kLanes) - q.chance;
        const Vec evidence = __builtin_convertvector(lead, Vec) * gains[v];
        // The scale that is 1 is left out, and so the prior's term out of this loop.
        scores[v] = kSampling ? term(evidence * q.gain_scale) + term(priors[v])
                              : term(evidence) + term(priors[v] * q.prior_scale);
        bits[v] = reaching(scores[v], list.least_score);
        if (kSampling) bits[v] |= reaching(keys_of(scores[v], hashes[v] * list.hash, list.lucky), list.least_key);
        any |= bits[v];
      }
      if (!any) continue;
      std::int32_t *to_classes = list.classes, *to_scores = list.scores;
      Index size = list.size;
      LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
        size = append(to_classes, to_scores, size, bits[v] & present[v], counting_from(n + v * kLanes), scores[v]);
      }
      list.size = size;
    }
  }
}

LIT_SHIFT_INLINE void sum_block(const Scan& job, const std::uint8_t* codes, BlockSums sums) {
#if LIT_SHIFT_LANES == 16
  if (job.samples >= kFewestForVnni && has_vnni()) return add_levels_vnni(job, codes, sums);
#endif
  const Index per_row = job.layout.per_row;
  for (Index begin = 0; begin < per_row; begin += kScanSpan)
    for (Index lane = 0; lane < 16; lane += kLanes)
      for_row_tiles<4>(job.samples, [&](Index sample, auto samples) {
        add_levels<decltype(samples)::value>(codes, job.tables + table_offset(sample, 0), lane, begin,
                                             std::min(begin + kScanSpan, per_row), sums + sample);
      });
}

void scan(const Scan& job) {
  alignas(64) std::int32_t sums[kScanSamples][CodeLayout::kBlock];
  for (Index block = job.first; block < job.last; ++block) {
    sum_block(job, job.codes + block * job.layout.per_row * CodeLayout::kBlock, sums);
    if (job.sampling) offer_block<true>(job, block, sums);
    else offer_block<false>(job, block, sums);
  }
}
