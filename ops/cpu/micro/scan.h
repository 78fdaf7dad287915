// Look-up scoring, in the manner of FAISS's fast scan. For each sample and class:
//   sum = sum over the sections s of lut[sample][s][winner[class][s]],  score = Quantizer::score(sum)
//
// Layout. Codes are in blocks of 64 classes, with two 4-bit winners to a byte; see `CodeLayout`. A look-up
// table (lut) is a sample's 16 quantized values in one section's window; see `lut_offset`.
//
// Tiling. A lut fits in a 128-bit register, so one byte shuffle looks up a whole vector of classes. A code's
// two look-ups add within a byte. The bytes then add as 16-bit lanes, once whole and once shifted down, from
// which the sums of the even and the odd bytes follow. A tile of samples shares each load of codes. A
// block's scores go straight to the samples' shortlists, since storing them all would spill from L2.

typedef std::uint8_t Bytes __attribute__((vector_size(kLanes * 4), aligned(1)));
typedef std::uint16_t Shorts __attribute__((vector_size(kLanes * 4)));

// Sums of this many bytes fit in 16 bits.
constexpr Index kScanSpan = 256;

LIT_SHIFT_INLINE Bytes look_up(const std::uint8_t* lut, Bytes places) {
#if LIT_SHIFT_LANES == 16
  const __m512i all = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)lut));
  return Bytes(_mm512_shuffle_epi8(all, __m512i(places)));
#elif LIT_SHIFT_LANES == 8
  const __m256i all = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)lut));
  return Bytes(_mm256_shuffle_epi8(all, __m256i(places)));
#elif defined(__clang__)
  Bytes found;
  LIT_SHIFT_UNROLL for (int i = 0; i < 16; ++i) found[i] = lut[places[i]];
  return found;
#else
  return __builtin_shuffle(*reinterpret_cast<const Bytes*>(lut), places);
#endif
}

// Sums in float64, so that the order of addition does not show in the float32 result.
Quantizer quantize(const float* x, Index n, bool absolute, std::uint8_t* levels) {
  const auto mean_of = [&](auto term) LIT_SHIFT_LAMBDA {
    DoubleVec sums{};
    for_vectors(0, n, [&](Index i, auto lanes) LIT_SHIFT_LAMBDA {
      sums += __builtin_convertvector(lanes.zero_rest(term(lanes.load(x + i))), DoubleVec);
    });
    double sum = 0;
    for (int i = 0; i < kLanes; ++i) sum += sums[i];
    return float(sum / n);
  };
  const float mean = mean_of([&](Vec v) LIT_SHIFT_LAMBDA { return v; });
  const float deviation =
      mean_of([&](Vec v) LIT_SHIFT_LAMBDA { return Vec(IntVec(v - mean) & 0x7fffffff); });

  Vec lows = splat(x[0]), highs = lows;
  for_vectors(0, n, [&](Index i, auto lanes) LIT_SHIFT_LAMBDA {
    const Vec v = lanes.zero_rest(splat(1)) > 0 ? lanes.load(x + i) : splat(x[0]);
    lows = v < lows ? v : lows, highs = v > highs ? v : highs;
  });
  float least = x[0], most = x[0];
  for (int i = 0; i < kLanes; ++i) least = std::min(least, +lows[i]), most = std::max(most, +highs[i]);

  // Quantizer::level, a vector at a time.
  typedef std::uint8_t ByteLanes __attribute__((vector_size(kLanes)));
  const Quantizer q = Quantizer::fit(least, most, mean, deviation, absolute);
  for_vectors(0, n, [&](Index i, auto lanes) LIT_SHIFT_LAMBDA {
    Vec y = (lanes.load(x + i) - q.low) * q.scale;
    const Vec top = splat(kLevels - 1);
    y = y > 0 ? (y < top ? y : top) : Vec{};
    const ByteLanes bytes = __builtin_convertvector(__builtin_convertvector(y, IntVec), ByteLanes);
    std::memcpy(levels + i, &bytes, kLanes);
  });
  return q;
}

LIT_SHIFT_INLINE IntVec term(Vec y) {
  const Vec most = splat(kMaxTerm);
#if LIT_SHIFT_LANES == 16  // g++ would compare and blend
  y = _mm512_min_ps(_mm512_max_ps(y, -most), most);
#elif LIT_SHIFT_LANES == 8
  y = _mm256_min_ps(_mm256_max_ps(y, -most), most);
#else
  y = y > -most ? y : -most, y = y < most ? y : most;
#endif
  return __builtin_convertvector(y, IntVec);
}

// Adds to sums[s][16*t + lane + i], for t < 4 and i < kLanes, over a block's codes [begin, end). `begin` is even.
// The levels of kCodes codes add within a byte, and the tables are laid out for kGroup samples.
template <int kSamples, int kCodes = 1, Index kGroup = kScanSamples>
LIT_SHIFT_INLINE void add_levels(const std::uint8_t* codes, const std::uint8_t* luts, Index lane,
                                 Index begin, Index end, BlockSums sums) {
  Shorts both[kSamples] = {}, odd[kSamples] = {};
  const std::uint8_t* lut = luts + lut_offset(0, 2 * begin, kGroup);
  // The steps to the next tables alternate, unless two codes are taken at a time.
  constexpr Index kFirst = lut_offset(0, 2 * kCodes, kGroup), kSecond = lut_offset(0, 4 * kCodes, kGroup) - kFirst;
  for (Index c = begin, step = kFirst; c < end; c += kCodes, lut += step, step ^= kFirst ^ kSecond) {
    Bytes places[2 * kCodes];
    LIT_SHIFT_UNROLL for (int i = 0; i < kCodes; ++i) {
      __builtin_prefetch(codes + (c + i + 48) * 64);
      const Bytes code = *reinterpret_cast<const Bytes*>(codes + (c + i) * 64 + 4 * lane);
      places[2 * i] = code & 15, places[2 * i + 1] = Bytes(Shorts(code) >> 4) & 15;
    }
    LIT_SHIFT_UNROLL for (int s = 0; s < kSamples; ++s) {
      const std::uint8_t* own = lut + lut_offset(s, 0);
      Bytes levels = look_up(own, places[0]);
      LIT_SHIFT_UNROLL for (int i = 1; i < 2 * kCodes; ++i) levels += look_up(own + 16 * i, places[i]);
      both[s] += Shorts(levels), odd[s] += Shorts(levels) >> 8;
    }
  }
  LIT_SHIFT_UNROLL for (int s = 0; s < kSamples; ++s) {
    const UintVec evens = UintVec(both[s] - (odd[s] << 8)), odds = UintVec(odd[s]);
    const UintVec parts[4] = {evens & 0xffff, odds & 0xffff, evens >> 16, odds >> 16};
    LIT_SHIFT_UNROLL for (int t = 0; t < 4; ++t) {
      std::int32_t* out = sums[s] + 16 * t + lane;
      store_scores(out, begin ? IntVec(parts[t]) + load_scores(out) : IntVec(parts[t]));
    }
  }
}

// Bit i is set where lane i's class belongs in the list. Under sampling every class whose noise
// exceeds the cap does, which spares working out its key.
template <bool kSampling>
LIT_SHIFT_INLINE unsigned candidate_mask(const Shortlist& list, IntVec scores, UintVec hashes) {
  if constexpr (!kSampling) return at_least(scores, list.min_score);
  const IntVec logarithm = logarithm_of(hashes * list.hash);
  const std::int32_t cap_logarithm = Sampling::kNoiseOfZero - list.noise_cap;
  const std::int32_t min_lead =
      std::max<Index>(Index(list.min_key) - Sampling::kNoiseOfZero, kNoScore);
#if LIT_SHIFT_LANES == 16
  __mmask16 fails = _mm512_cmpge_epi32_mask(__m512i(logarithm), _mm512_set1_epi32(cap_logarithm));
  fails = _mm512_mask_cmplt_epi32_mask(fails, __m512i(scores - logarithm), _mm512_set1_epi32(min_lead));
  return 0xffff ^
         _mm512_mask_cmplt_epi32_mask(fails, __m512i(scores), _mm512_set1_epi32(list.min_score));
#else
  return at_least(
      (logarithm >= cap_logarithm) & (scores - logarithm < min_lead) & (scores < list.min_score), 0);
#endif
}

// Turns a block's sums into scores, by Quantizer::score, and appends the candidates to the
// samples' lists. Whether a sample has anything to append is a coin toss, so the first loop only
// notes that.
template <bool kSampling>
LIT_SHIFT_INLINE void add_block_candidates(const ScanArgs& args, Index block, BlockSums sums) {
  constexpr int kVectors = 4;
  for (Index first = 0; first < CodeLayout::kBlock; first += kVectors * kLanes) {
    const Index n = block * CodeLayout::kBlock + first, left = args.layout.rows - n;
    if (left <= 0) return;
    const std::uint64_t present = ~0ull >> (64 - std::min<Index>(left, 64));
    Vec gains[kVectors], priors[kVectors];
    UintVec hashes[kVectors];
    LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Index at = n + v * kLanes;
      const Masked lanes(left - v * kLanes);
      gains[v] = lanes.load(args.terms.gain + at), priors[v] = lanes.load(args.terms.prior + at);
      hashes[v] = odd_hashes(iota(at));
    }
    std::uint64_t bits[kScanSamples];
    unsigned appending = 0;
    for (Index s = 0; s < args.samples; ++s) {
      const Quantizer q = args.quantizers[s];
      const Shortlist list = args.lists[s];
      std::uint64_t own = 0;
      LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
        std::int32_t* at = sums[s] + first + v * kLanes;
        const Vec evidence = __builtin_convertvector(load_scores(at) - q.expected_sum, Vec) * gains[v];
        // The scale that is 1 is left out, and so the prior's term out of this loop.
        const IntVec scores = kSampling ? term(evidence * q.gain_scale) + term(priors[v])
                                      : term(evidence) + term(priors[v] * q.prior_scale);
        store_scores(at, scores);
        own |= std::uint64_t(candidate_mask<kSampling>(list, scores, hashes[v])) << v * kLanes;
      }
      bits[s] = own & present, appending |= (own != 0) << s;
    }
    for (; appending; appending &= appending - 1) {
      const int s = __builtin_ctz(appending);
      Shortlist list = args.lists[s];
      LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
        list.size = append(
            list.classes, list.scores, list.size, bits[s] >> v * kLanes & first_lanes(kLanes),
            iota(n + v * kLanes), load_scores(sums[s] + first + v * kLanes));
      }
      args.lists[s].size = list.size;
    }
  }
}

LIT_SHIFT_INLINE bool sums_with_vnni(Index samples) {
#if LIT_SHIFT_LANES == 16
  return samples >= kMinVnniSamples && has_vnni();
#else
  return false;
#endif
}

LIT_SHIFT_INLINE void sum_block(const ScanArgs& args, const std::uint8_t* codes, BlockSums sums) {
#if LIT_SHIFT_LANES == 16
  if (sums_with_vnni(args.samples)) return add_levels_vnni(args, codes, sums);
#endif
  const Index codes_per_row = args.layout.codes_per_row;
  for (Index begin = 0; begin < codes_per_row; begin += kScanSpan)
    for (Index lane = 0; lane < 16; lane += kLanes)
      for_row_tiles<4>(args.samples, [&](Index sample, auto samples) {
        add_levels<decltype(samples)::value>(codes, args.luts + lut_offset(sample, 0), lane, begin,
                                             std::min(begin + kScanSpan, codes_per_row), sums + sample);
      });
}

void scan(const ScanArgs& args) {
  alignas(64) std::int32_t sums[kScanSamples][CodeLayout::kBlock];
  for (Index block = args.first; block < args.last; ++block) {
    sum_block(args, args.codes + block * args.layout.codes_per_row * CodeLayout::kBlock, sums);
    if (args.sampling) add_block_candidates<true>(args, block, sums);
    else add_block_candidates<false>(args, block, sums);
  }
}
