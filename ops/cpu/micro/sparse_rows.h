// Arithmetic between one row of the head's weight and the few samples that selected it: weighted
// sums of rows, and the optimizers' steps on such a sum. `WtaKernels` has each one's formula.
//
// Layout. Every row is `width` consecutive values, and is reached through its own pointer.
//
// Tiling. These are bound by reading the weights from memory, so each goes along its row once, four vectors
// at a time. Selected rows are not adjacent, so the hardware cannot see the next one coming, and each loop
// prefetches it while it works on this one.

template <int kVectors, class Lanes>
LIT_SHIFT_INLINE void add_rows(const WeightedSum& args, Index first, Index last, Index i, Lanes lanes,
                               Vec (&acc)[kVectors]) {
  for (Index r = first; r < last; ++r) {
    const Vec factor = splat(args.factors[r]);
    LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
      acc[v] += factor * lanes.load(args.rows[r] + i + v * kLanes);
    }
  }
}

// Adds the rows [first, last) to kVectors of `out`, while later rows are fetched.
template <int kVectors, class Lanes>
LIT_SHIFT_INLINE void weighted_sum_tile(const WeightedSum& args, Index first, Index last, Index i, Lanes lanes,
                                        Index ahead, float* out) {
  Vec acc[kVectors];
  LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) acc[v] =
      first ? lanes.load(out + i + v * kLanes) : Vec{};
  for (Index r = first; r < last; ++r) {
    if (r + ahead < args.count) fetch<kVectors>(args.rows[r + ahead] + i);
    add_rows(args, r, r + 1, i, lanes, acc);
  }
  LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) lanes.store(out + i + v * kLanes, acc[v]);
}

// A pass takes at least four rows and about 12 kB, and fetches those of the next. A short row's sums
// all stay in registers.
void gather_weighted_sum(const WeightedSum& args, float* out) {
  constexpr int kWide = kRegisters / 2;
  const Index rows = std::clamp<Index>(3072 / args.width, 4, 32), wide = args.width <= 768 ? args.width : 0;
  for (Index first = 0; first < args.count; first += rows) {
    const Index last = std::min(first + rows, args.count);
    Index i = 0;
    for (; i + kWide * kLanes <= wide; i += kWide * kLanes)
      weighted_sum_tile<kWide>(args, first, last, i, Unmasked(), rows, out);
    for (; i + 4 * kLanes <= args.width; i += 4 * kLanes)
      weighted_sum_tile<4>(args, first, last, i, Unmasked(), rows, out);
    for (; i < args.width; i += kLanes)
      weighted_sum_tile<1>(args, first, last, i, Masked(args.width - i), rows, out);
  }
}

void weighted_sum(const WeightedSum& args, float* out) {
  for_row_vectors(args.width, [&](Index i, auto lanes, auto vectors) LIT_SHIFT_LAMBDA {
    weighted_sum_tile<decltype(vectors)::value>(args, 0, args.count, i, lanes, args.count, out);
  });
}

void sgd_step(const WeightedSum& args, SgdOptions options, SgdDrift d, float* w, float* m, Index next) {
  for_row_vectors(args.width, [&](Index i, auto lanes, auto vectors) LIT_SHIFT_LAMBDA {
    constexpr int kVectors = decltype(vectors)::value;
    fetch<kVectors>(w + next + i);
    if (m) fetch<kVectors>(m + next + i);
    Vec gradient[kVectors] = {};
    add_rows(args, 0, args.count, i, lanes, gradient);
    LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Index at = i + v * kLanes;
      const Vec old = lanes.load(w + at), old_velocity = m ? lanes.load(m + at) : Vec{};
      const Vec weight = old + (d.ww * old + d.wm * old_velocity);
      Vec step = gradient[v] + options.weight_decay * weight;
      if (m) {
        const Vec velocity = options.momentum * (old_velocity + (d.mw * old + d.mm * old_velocity)) + step;
        lanes.store(m + at, velocity);
        step = options.nesterov ? step + options.momentum * velocity : velocity;
      }
      lanes.store(w + at, weight - options.lr * step);
    }
  });
}

LIT_SHIFT_INLINE Vec square_root(Vec v) {
#if LIT_SHIFT_LANES == 16
  return _mm512_sqrt_ps(v);
#elif LIT_SHIFT_LANES == 8
  return _mm256_sqrt_ps(v);
#else
  return Vec{sqrtf(v[0]), sqrtf(v[1]), sqrtf(v[2]), sqrtf(v[3])};
#endif
}

void adamw_step(const WeightedSum& args, const AdamWRow& options, float* w, float* m, float* v, Index next) {
  const AdamWRow r = options;
  for_row_vectors(args.width, [&](Index i, auto lanes, auto vectors) LIT_SHIFT_LAMBDA {
    constexpr int kVectors = decltype(vectors)::value;
    fetch<kVectors>(w + next + i), fetch<kVectors>(m + next + i), fetch<kVectors>(v + next + i);
    Vec gradient[kVectors] = {};
    add_rows(args, 0, args.count, i, lanes, gradient);
    LIT_SHIFT_UNROLL for (int k = 0; k < kVectors; ++k) {
      const Index at = i + k * kLanes;
      Vec weight = r.decay_factor * lanes.load(w + at), mean = lanes.load(m + at), square = lanes.load(v + at);
      if (r.skipped_lr)
        weight -= square != 0 ? r.skipped_lr * mean / (square_root(square) * r.skipped_correction2 + r.eps) : Vec{};
      mean = r.beta1_power * mean + r.one_minus_beta1 * gradient[k];
      square = r.beta2_power * square + r.one_minus_beta2 * gradient[k] * gradient[k];
      lanes.store(m + at, mean), lanes.store(v + at, square);
      lanes.store(w + at, weight - r.step_size * mean / (square_root(square) * r.correction2 + r.eps));
    }
  });
}
