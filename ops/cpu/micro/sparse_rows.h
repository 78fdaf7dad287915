// Arithmetic between one weight row and the few samples that chose it; `WtaMicro` has the formulas.
//
// These are bound by reading the weights from memory. Chosen rows are not adjacent, so the hardware
// cannot see the next one coming, and each loop fetches it while it works on this one.

// Calls body(i, lanes, Int<vectors>) over a row: four vectors at a time, then single ones.
template <class Body>
LIT_SHIFT_INLINE void for_stretches(Index width, Body body) {
  Index i = 0;
  for (; i + 4 * kLanes <= width; i += 4 * kLanes) body(i, Whole(), Int<4>());
  for (; i < width; i += kLanes) body(i, Partial(width - i), Int<1>());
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
    for_stretches(width, [&](Index i, auto lanes, auto vectors) LIT_SHIFT_LAMBDA {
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

template <int kVectors, class Lanes>
LIT_SHIFT_INLINE void add_rows(const Blend& job, Index first, Index last, Index i, Lanes lanes,
                               Vec (&acc)[kVectors]) {
  for (Index r = first; r < last; ++r) {
    const Vec factor = splat(job.factors[r]);
    LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
      acc[v] += factor * lanes.load(job.rows[r] + i + v * kLanes);
    }
  }
}

// Four rows at a time, while the next four are fetched.
void blend(const Blend& job, float* out) {
  for (Index first = 0; first < job.count; first += 4) {
    const Index last = std::min(first + 4, job.count), ahead = std::min(last + 4, job.count);
    for_stretches(job.width, [&](Index i, auto lanes, auto vectors) LIT_SHIFT_LAMBDA {
      constexpr int kVectors = decltype(vectors)::value;
      for (Index r = last; r < ahead; ++r) fetch<kVectors>(job.rows[r] + i);
      Vec acc[kVectors];
      LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
        acc[v] = first ? lanes.load(out + i + v * kLanes) : Vec{};
      }
      add_rows(job, first, last, i, lanes, acc);
      LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) lanes.store(out + i + v * kLanes, acc[v]);
    });
  }
}

void descend(const Blend& job, Descent rule, float* w, float* m, Index next) {
  for_stretches(job.width, [&](Index i, auto lanes, auto vectors) LIT_SHIFT_LAMBDA {
    constexpr int kVectors = decltype(vectors)::value;
    fetch<kVectors>(w + next + i);
    if (m) fetch<kVectors>(m + next + i);
    Vec gradient[kVectors] = {};
    add_rows(job, 0, job.count, i, lanes, gradient);
    LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Index at = i + v * kLanes;
      const Vec weight = lanes.load(w + at);
      Vec step = gradient[v] + rule.decay * weight;
      if (m) {
        const Vec velocity = rule.momentum * lanes.load(m + at) + step;
        lanes.store(m + at, velocity);
        step = rule.nesterov ? step + rule.momentum * velocity : velocity;
      }
      lanes.store(w + at, weight - rule.rate * step);
    }
  });
}
