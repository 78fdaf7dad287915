// The loops of ../wta/search.cpp; `WtaKernels` has each one's formula. The sums are those of scan.h.
//
// A query's tables are several times as long as in training. So without VNNI, four queries keep theirs in the L1
// cache while they pass over a span of codes, which stays in L2 for the next four.

constexpr Index kGroup = 4, kSpanBytes = 128 << 10;

void query_luts(const float* query, Index width, float per_level, Index sample, Index samples, std::uint8_t* luts) {
  const Index group = sums_with_vnni(samples) ? kScanSamples : kGroup;
  luts += sample / group * lut_offset(0, width / 2, group);
  constexpr int kVectors = 16 / kLanes;
  Vec firsts[kVectors], seconds[kVectors];
  for (int i = 0; i < 16; ++i) {
    firsts[i / kLanes][i % kLanes] = kCodeValues[i % 4] * per_level;
    seconds[i / kLanes][i % kLanes] = kCodeValues[i / 4] * per_level;
  }
  typedef std::uint8_t ByteLanes __attribute__((vector_size(kLanes)));
  for (Index section = 0; section < width / 2; ++section) {
    LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vec levels = query[2 * section] * firsts[v] + query[2 * section + 1] * seconds[v] + (kZeroLevel + 0.5f);
      const ByteLanes bytes = __builtin_convertvector(__builtin_convertvector(levels, IntVec), ByteLanes);
      std::memcpy(luts + lut_offset(sample % group, section, group) + v * kLanes, &bytes, kLanes);
    }
  }
}

LIT_SHIFT_INLINE void store_bounds(const BoundArgs& args, Index block, Index first, Index samples, BlockSums sums) {
  const RowCodes& rows = args.rows;
  const std::int32_t zero_sum = 2 * rows.layout.codes_per_row * kZeroLevel;
  const Vec infinity = splat(__builtin_inff());
  for (Index i = 0, n = block * CodeLayout::kBlock; i < CodeLayout::kBlock; i += kLanes, n += kLanes) {
    const UintVec words = UintVec(load_scores(rows.scales + n));
    const Vec gains = Vec(words & 0xffff0000), deviations = Vec(words << 16);
    const Vec anchors = Unmasked().load(rows.anchors + n);
    const Vec biases = args.bias ? Masked(rows.layout.rows - n).load(args.bias + n) : Vec{};
    for (Index s = 0; s < samples; ++s) {
      const QueryTerms& q = args.terms[first + s];
      const Vec estimate = __builtin_convertvector(load_scores(sums[s] + i) - zero_sum, Vec) * (q.step * gains);
      const Vec bound = estimate + (q.margin * deviations + (q.along * anchors + biases));
      Unmasked().store(args.out + (first + s) * args.pitch + n, bound < infinity ? bound : infinity);
    }
  }
}

void upper_bounds(const BoundArgs& given) {
  const BoundArgs args = given;  // which no store can change
  const Index count = args.rows.layout.codes_per_row, block_bytes = count * CodeLayout::kBlock;
  alignas(64) std::int32_t sums[kScanSamples][CodeLayout::kBlock];
  if (sums_with_vnni(args.samples)) {
    const ScanArgs scan{.layout = args.rows.layout, .samples = args.samples, .luts = args.luts};
    for (Index block = args.first; block < args.last; ++block) {
      sum_block(scan, args.rows.codes + block * block_bytes, sums);
      store_bounds(args, block, 0, args.samples, sums);
    }
    return;
  }
  for (Index span = ceil_div(kSpanBytes, block_bytes), start = args.first; start < args.last; start += span)
    for (Index first = 0; first < args.samples; first += kGroup)
      with_constant<kGroup, 1>(args.samples - first, [&](auto samples) LIT_SHIFT_LAMBDA {
        const std::uint8_t* luts = args.luts + first / kGroup * lut_offset(0, 2 * count, kGroup);
        for (Index block = start; block < std::min(start + span, args.last); ++block) {
          for (Index begin = 0; begin < count; begin += kScanSpan)
            for (Index lane = 0; lane < 16; lane += kLanes)
              add_levels<decltype(samples)::value, 2, kGroup>(args.rows.codes + block * block_bytes, luts, lane, begin,
                                                              std::min(begin + kScanSpan, count), sums);
          store_bounds(args, block, first, samples, sums);
        }
      });
}

void block_maxima(const float* values, Index blocks, float* out) {
  for (Index block = 0; block < blocks; ++block, values += CodeLayout::kBlock) {
    Vec most = Unmasked().load(values);
    LIT_SHIFT_UNROLL for (int i = kLanes; i < CodeLayout::kBlock; i += kLanes) {
      most = at_least(most, Unmasked().load(values + i));
    }
    out[block] = most[0];
    LIT_SHIFT_UNROLL for (int i = 1; i < kLanes; ++i) out[block] = out[block] > most[i] ? out[block] : most[i];
  }
}

std::uint64_t reaching(const float* block, float threshold) {
  std::uint64_t bits = 0;
  LIT_SHIFT_UNROLL for (int i = 0; i < CodeLayout::kBlock; i += kLanes) {
    bits |= std::uint64_t(at_least(Unmasked().load(block + i) < threshold, 0)) << i;
  }
  return bits;
}

LIT_SHIFT_INLINE Vec widened(const float* p) { return Unmasked().load(p); }
LIT_SHIFT_INLINE Vec widened(const std::uint16_t* bfloat16) {
  typedef std::uint16_t Halves __attribute__((vector_size(kLanes * 2), aligned(2)));
  return Vec(__builtin_convertvector(*reinterpret_cast<const Halves*>(bfloat16), UintVec) << 16);
}

template <class T, bool kUnitRows>
LIT_SHIFT_INLINE float scattered_dot(const float* x, const T* row, const T* ahead, Index width) {
  Vec sums[4] = {}, squares[4] = {};
  const auto add = [&](int v, Vec values, Vec weights) LIT_SHIFT_LAMBDA {
    sums[v] += values * weights;
    if (kUnitRows) squares[v] += weights * weights;
  };
  Index i = 0;
  for (; i + 4 * kLanes <= width; i += 4 * kLanes) {
    LIT_SHIFT_UNROLL for (int v = 0; v < 4; ++v) {
      if (v * kLanes * sizeof(T) % 64 == 0) __builtin_prefetch(ahead + i + v * kLanes, 0, 2);
      add(v, Unmasked().load(x + i + v * kLanes), widened(row + i + v * kLanes));
    }
  }
  for (; i < width; i += kLanes) {
    T rest[kLanes] = {};
    std::memcpy(rest, row + i, std::min<Index>(kLanes, width - i) * sizeof(T));
    add(0, Masked(width - i).load(x + i), widened(rest));
  }
  const float sum = sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  const float norm = __builtin_sqrtf(sum_lanes((squares[0] + squares[1]) + (squares[2] + squares[3])));
  return kUnitRows && norm != 0 ? sum / norm : sum;
}

void scattered_dots(const float* x, const ExactRows& rows, const std::int32_t* classes, Index count, float* out) {
  const auto each = [&]<class T>(const T* weight) LIT_SHIFT_LAMBDA {
    const Index width = rows.width, lead = 1 + 4096 / (width * sizeof(T));
    for (Index i = 0; i < count; ++i) {
      const T *row = weight + classes[i] * width, *ahead = weight + classes[std::min(i + lead, count - 1)] * width;
      out[i] = rows.unit ? scattered_dot<T, true>(x, row, ahead, width) : scattered_dot<T, false>(x, row, ahead, width);
    }
  };
  if (rows.is_bfloat16) each(static_cast<const std::uint16_t*>(rows.weight));
  else each(static_cast<const float*>(rows.weight));
}
