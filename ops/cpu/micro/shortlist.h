// A streaming top-k: keeps the classes that may be among a sample's k best, without sorting and with few
// branches. A `Shortlist` is two parallel arrays, of classes and of scores, in the classes' order.
//
// Scores arrive a vector at a time, and those that reach the list's thresholds are appended. Now and then
// `prune` raises the thresholds and drops what falls below. Of n classes in no special order, a few times
// k * ln(n / k) are ever stored, so a list stays in the L1 cache.

typedef unsigned UintVec __attribute__((vector_size(kLanes * 4)));
typedef int UnalignedIntVec __attribute__((vector_size(kLanes * 4), aligned(4)));

LIT_SHIFT_INLINE IntVec load_scores(const std::int32_t* p) {
  return *reinterpret_cast<const UnalignedIntVec*>(p);
}

LIT_SHIFT_INLINE void store_scores(std::int32_t* p, IntVec v) { *reinterpret_cast<UnalignedIntVec*>(p) = v; }

LIT_SHIFT_INLINE IntVec iota(Index first) {
  static constexpr std::int32_t kCounts[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_scores(kCounts) + int(first);
}

// Bit i is set where lane i reaches the threshold.
LIT_SHIFT_INLINE unsigned at_least(IntVec scores, std::int32_t threshold) {
#if LIT_SHIFT_LANES == 16
  return _mm512_cmpge_epi32_mask(__m512i(scores), _mm512_set1_epi32(threshold));
#elif LIT_SHIFT_LANES == 8
  return _mm256_movemask_ps(Vec(scores >= threshold));
#else
  const IntVec bits = (scores >= threshold) & IntVec{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

// Appends the lanes whose bits are set at place `size`, and returns the new size.
LIT_SHIFT_INLINE Index append(std::int32_t* to_classes, std::int32_t* to_scores, Index size,
                              unsigned bits, IntVec classes, IntVec scores) {
#if LIT_SHIFT_LANES == 16
  // Compressing straight into memory is very slow on Zen 4.
  store_scores(to_classes + size,
               IntVec(_mm512_mask_compress_epi32(__m512i(classes), bits, __m512i(classes))));
  store_scores(to_scores + size,
               IntVec(_mm512_mask_compress_epi32(__m512i(scores), bits, __m512i(scores))));
  return size + __builtin_popcount(bits);
#else
  for (; bits; bits &= bits - 1, ++size)
    to_classes[size] = classes[__builtin_ctz(bits)], to_scores[size] = scores[__builtin_ctz(bits)];
  return size;
#endif
}

// Sampling::odd_hash, which is compiled without this instruction set and so cannot take its vectors.
LIT_SHIFT_INLINE UintVec odd_hashes(IntVec classes) {
  UintVec x = UintVec(classes);
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return (x ^ x >> 16) | 1;
}

// Sampling::kNoiseOfZero less Sampling::noise.
LIT_SHIFT_INLINE IntVec logarithm_of(UintVec product) {
  return IntVec(__builtin_convertvector(IntVec(product >> 1), Vec)) >> 7;
}

// Sampling::key.
LIT_SHIFT_INLINE IntVec keys_of(IntVec scores, UintVec product, std::int32_t noise_cap) {
  const IntVec noise = Sampling::kNoiseOfZero - logarithm_of(product);
  return (noise > noise_cap ? IntVec{} + Sampling::kCappedScore : scores) + noise;
}

// `values` is padded to a multiple of four vectors.
LIT_SHIFT_INLINE Index count_at_least(const std::int32_t* values, Index size, std::int32_t threshold) {
  Index count = 0;
  for (Index i = 0; i < size; i += 4 * kLanes) {
    LIT_SHIFT_UNROLL for (int v = 0; v < 4; ++v) {
      count += __builtin_popcount(at_least(load_scores(values + i + v * kLanes), threshold));
    }
  }
  return count;
}

// By bisection, which first tries to leave out the far higher forced scores and capped keys.
std::int32_t topk_threshold(std::int32_t* values, Index size, Index wanted, Index slack) {
  if (wanted == 0) return INT32_MAX;
  if (size <= wanted) return kNoScore + 1;
  LIT_SHIFT_UNROLL for (int v = 0; v < 4; ++v)
      store_scores(values + size + v * kLanes, IntVec{} + kNoScore);
  // Less 1, kNoScore wraps round to the highest value; plus `wrap`, a capped key to a low one.
  const unsigned wrap = (1u << 31) - Sampling::kCappedScore;
  IntVec lows = IntVec{} + INT32_MAX, highs = IntVec{} + INT32_MIN;
  for (Index i = 0; i < size; i += kLanes) {
    const UintVec v = UintVec(load_scores(values + i));
    const IntVec lowered = IntVec(v - 1), raised = IntVec(v + wrap);
    lows = lowered < lows ? lowered : lows, highs = raised > highs ? raised : highs;
  }
  std::int32_t least = INT32_MAX, most = INT32_MIN;
  for (int i = 0; i < kLanes; ++i) least = std::min(least, +lows[i]), most = std::max(most, +highs[i]);
  Index low = Index(least) + 1, high = Index(most) - wrap;
  if (count_at_least(values, size, Sampling::kCappedScore) >= wanted)
    low = Sampling::kCappedScore, high = kForcedScore;
  while (low < high) {
    const Index middle = low + (high - low + 1) / 2, count = count_at_least(values, size, middle);
    if (wanted <= count && count <= wanted + slack) return middle;
    low = count > wanted ? middle : low, high = count > wanted ? high : middle - 1;
  }
  return low;
}

void sampling_keys(const Shortlist& list, std::int32_t* keys) {
  for (Index i = 0; i < list.size; i += kLanes) {
    const UintVec product = odd_hashes(load_scores(list.classes + i)) * list.hash;
    store_scores(keys + i, keys_of(load_scores(list.scores + i), product, list.noise_cap));
  }
}

LIT_SHIFT_INLINE unsigned first_lanes(Index count) {
  return (1u << std::clamp<Index>(count, 0, kLanes)) - 1;
}

void prune(Shortlist& list, Index best_scores, Index best_keys, std::int32_t* keys) {
  const Index size = list.size;
  list.min_score =
      std::max(list.min_score, topk_threshold(list.scores, size, best_scores, best_scores / 8));
  if (best_keys) {
    sampling_keys(list, keys);
    list.min_key = std::max(list.min_key, topk_threshold(keys, size, best_keys, best_keys / 8));
  }
  const Shortlist l = list;
  Index kept = 0;
  for (Index i = 0; i < size; i += kLanes) {
    const IntVec scores = load_scores(l.scores + i);
    unsigned bits = at_least(scores, l.min_score);
    if (best_keys) bits |= at_least(load_scores(keys + i), l.min_key);
    kept = append(l.classes, l.scores, kept, bits & first_lanes(size - i),
                  load_scores(l.classes + i), scores);
  }
  list.size = kept;
}

void add_candidates(const std::int32_t* scores, Index first, Index last, Shortlist& list) {
  const Shortlist l = list;
  Index size = l.size;
  for (Index n = first; n < last; n += kLanes) {
    const IntVec own = load_scores(scores + n);
    const unsigned bits = at_least(own, l.min_score) & first_lanes(last - n);
    size = append(l.classes, l.scores, size, bits, iota(n), own);
  }
  list.size = size;
}
