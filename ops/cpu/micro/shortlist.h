// Narrows a row of scores down to the few best, without sorting and with few branches.
//
// Deal the classes into twice as many groups as are wanted. The wanted-th best of the groups' maxima
// is a bound that about 1.4 times the wanted number of classes reach.

// Scores lie in whole vectors, padded with this.
constexpr std::int32_t kNoScore = INT32_MIN;

LIT_SHIFT_INLINE Mask load_scores(const std::int32_t* p) {
  return *reinterpret_cast<const Scores*>(p);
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

// The wanted-th highest score, by bisection.
std::int32_t nth_highest(const std::int32_t* scores, Index size, Index wanted) {
  Index low = INT32_MAX, high = kNoScore;
  for (Index i = 0; i < size; ++i) {
    low = std::min<std::int32_t>(low, scores[i] == kNoScore ? INT32_MAX : scores[i]);
    high = std::max<std::int32_t>(high, scores[i]);
  }
  while (low < high) {
    const std::int32_t middle = low + (high - low + 1) / 2;
    Index count = 0;
    for (Index i = 0; i < size; i += kLanes)
      count += __builtin_popcount(reaching(load_scores(scores + i), middle));
    if (count >= wanted) low = middle;
    else high = middle - 1;
  }
  return low;
}

void shortlist(const std::int32_t* scores, Index padded, Index wanted, Shortlist& out) {
  const Index groups = std::min(ceil_div(2 * wanted, 64) * 64, padded);
  std::int32_t* maxima = out.scores;
  std::memcpy(maxima, scores, groups * sizeof(std::int32_t));
  for (Index first = groups; first < padded; first += groups) {
    for (Index i = 0, end = std::min(groups, padded - first); i < end; i += kLanes) {
      const Mask a = load_scores(maxima + i), b = load_scores(scores + first + i);
      *reinterpret_cast<Scores*>(maxima + i) = a > b ? a : b;
    }
  }
  const std::int32_t bound = nth_highest(maxima, groups, wanted);

  Index size = 0;
  for (Index first = 0; first < padded; first += 64) {
    std::uint64_t hits = 0;
    LIT_SHIFT_UNROLL for (int i = 0; i < 64; i += kLanes) {
      hits |= std::uint64_t(reaching(load_scores(scores + first + i), bound)) << i;
    }
    for (; hits; hits &= hits - 1) {
      const Index n = first + __builtin_ctzll(hits);
      out.classes[size] = n, out.scores[size++] = scores[n];
    }
  }
  for (int i = 0; i < kLanes; ++i) out.scores[size + i] = kNoScore;
  out.size = size;
  out.threshold = nth_highest(out.scores, ceil_div(size, kLanes) * kLanes, wanted);
}
