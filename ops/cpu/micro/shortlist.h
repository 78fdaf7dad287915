// Keeps the classes that may be among a sample's best, without sorting and with few branches.
//
// Scores are offered a block at a time, and those that reach the list's bounds are appended. Now and
// then `narrow` raises the bounds and drops what falls below. Of n classes in no special order, a few
// times wanted * ln(n / wanted) are ever stored, so a list stays in the L1 cache.

typedef unsigned Words __attribute__((vector_size(kLanes * 4)));
typedef int Scores __attribute__((vector_size(kLanes * 4), aligned(4)));

LIT_SHIFT_INLINE Mask load_scores(const std::int32_t* p) {
  return *reinterpret_cast<const Scores*>(p);
}

LIT_SHIFT_INLINE void store_scores(std::int32_t* p, Mask v) { *reinterpret_cast<Scores*>(p) = v; }

LIT_SHIFT_INLINE Mask counting_from(Index first) {
  static constexpr std::int32_t kCounts[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_scores(kCounts) + int(first);
}

// Bit i is set where lane i reaches the bound.
LIT_SHIFT_INLINE unsigned reaching(Mask scores, std::int32_t bound) {
#if LIT_SHIFT_LANES == 16
  return _mm512_cmpge_epi32_mask(__m512i(scores), _mm512_set1_epi32(bound));
#elif LIT_SHIFT_LANES == 8
  return _mm256_movemask_ps(Vec(scores >= bound));
#else
  const Mask bits = (scores >= bound) & Mask{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

// Appends the lanes whose bits are set at place `size`, and returns the new size.
LIT_SHIFT_INLINE Index append(std::int32_t* to_classes, std::int32_t* to_scores, Index size,
                              unsigned bits, Mask classes, Mask scores) {
#if LIT_SHIFT_LANES == 16
  // Compressing straight into memory is very slow on Zen 4.
  store_scores(to_classes + size,
               Mask(_mm512_mask_compress_epi32(__m512i(classes), bits, __m512i(classes))));
  store_scores(to_scores + size,
               Mask(_mm512_mask_compress_epi32(__m512i(scores), bits, __m512i(scores))));
  return size + __builtin_popcount(bits);
#else
  for (; bits; bits &= bits - 1, ++size)
    to_classes[size] = classes[__builtin_ctz(bits)], to_scores[size] = scores[__builtin_ctz(bits)];
  return size;
#endif
}

// Sampling::odd_hash, which is compiled without this instruction set and so cannot take its vectors.
LIT_SHIFT_INLINE Words odd_hashes(Mask classes) {
  Words x = Words(classes);
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return (x ^ x >> 16) | 1;
}

// Sampling::kNoiseOfZero less Sampling::noise.
LIT_SHIFT_INLINE Mask logarithm_of(Words product) {
  return Mask(__builtin_convertvector(Mask(product >> 1), Vec)) >> 7;
}

// Sampling::key.
LIT_SHIFT_INLINE Mask keys_of(Mask scores, Words product, std::int32_t lucky) {
  const Mask noise = Sampling::kNoiseOfZero - logarithm_of(product);
  return (noise > lucky ? Mask{} + Sampling::kLuckyScore : scores) + noise;
}

// `values` is padded to a multiple of four vectors.
LIT_SHIFT_INLINE Index count_reaching(const std::int32_t* values, Index size, std::int32_t bound) {
  Index count = 0;
  for (Index i = 0; i < size; i += 4 * kLanes) {
    LIT_SHIFT_UNROLL for (int v = 0; v < 4; ++v) {
      count += __builtin_popcount(reaching(load_scores(values + i + v * kLanes), bound));
    }
  }
  return count;
}

// By bisection, which first tries to leave out the far higher forced scores and lucky keys.
std::int32_t bound_of_best(std::int32_t* values, Index size, Index wanted, Index slack) {
  if (wanted == 0) return INT32_MAX;
  if (size <= wanted) return kNoScore + 1;
  LIT_SHIFT_UNROLL for (int v = 0; v < 4; ++v)
      store_scores(values + size + v * kLanes, Mask{} + kNoScore);
  // Less 1, kNoScore wraps round to the highest value; plus `wrap`, a lucky key to a low one.
  const unsigned wrap = (1u << 31) - Sampling::kLuckyScore;
  Mask lows = Mask{} + INT32_MAX, highs = Mask{} + INT32_MIN;
  for (Index i = 0; i < size; i += kLanes) {
    const Words v = Words(load_scores(values + i));
    const Mask lowered = Mask(v - 1), raised = Mask(v + wrap);
    lows = lowered < lows ? lowered : lows, highs = raised > highs ? raised : highs;
  }
  std::int32_t least = INT32_MAX, most = INT32_MIN;
  for (int i = 0; i < kLanes; ++i) least = std::min(least, +lows[i]), most = std::max(most, +highs[i]);
  Index low = Index(least) + 1, high = Index(most) - wrap;
  if (count_reaching(values, size, Sampling::kLuckyScore) >= wanted)
    low = Sampling::kLuckyScore, high = kForcedScore;
  while (low < high) {
    const Index middle = low + (high - low + 1) / 2, count = count_reaching(values, size, middle);
    if (wanted <= count && count <= wanted + slack) return middle;
    low = count > wanted ? middle : low, high = count > wanted ? high : middle - 1;
  }
  return low;
}

void sampling_keys(const Shortlist& list, std::int32_t* keys) {
  for (Index i = 0; i < list.size; i += kLanes) {
    const Words product = odd_hashes(load_scores(list.classes + i)) * list.hash;
    store_scores(keys + i, keys_of(load_scores(list.scores + i), product, list.lucky));
  }
}

LIT_SHIFT_INLINE unsigned first_lanes(Index count) {
  return (1u << std::clamp<Index>(count, 0, kLanes)) - 1;
}

void narrow(Shortlist& list, Index best_scores, Index best_keys, std::int32_t* keys) {
  const Index size = list.size;
  list.least_score =
      std::max(list.least_score, bound_of_best(list.scores, size, best_scores, best_scores / 8));
  if (best_keys) {
    sampling_keys(list, keys);
    list.least_key = std::max(list.least_key, bound_of_best(keys, size, best_keys, best_keys / 8));
  }
  const Shortlist l = list;
  Index kept = 0;
  for (Index i = 0; i < size; i += kLanes) {
    const Mask scores = load_scores(l.scores + i);
    unsigned bits = reaching(scores, l.least_score);
    if (best_keys) bits |= reaching(load_scores(keys + i), l.least_key);
    kept = append(l.classes, l.scores, kept, bits & first_lanes(size - i),
                  load_scores(l.classes + i), scores);
  }
  list.size = kept;
}

void offer(const std::int32_t* scores, Index first, Index last, Shortlist& list) {
  const Shortlist l = list;
  Index size = l.size;
  for (Index n = first; n < last; n += kLanes) {
    const Mask own = load_scores(scores + n);
    const unsigned bits = reaching(own, l.least_score) & first_lanes(last - n);
    size = append(l.classes, l.scores, size, bits, counting_from(n), own);
  }
  list.size = size;
}
