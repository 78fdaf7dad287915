// A 1x1 convolution with packed weights; `PackedProduct` has the formula.
//
// Pixels run along the lanes, and a tile of 6 channels x 4 vectors (x 2 with 16 registers) keeps its
// sums in registers. The weights are one stream in the order of their use, fetched well ahead,
// because at batch 1 each is used only a few times.
//
// A 7x7 map is three vectors and one pixel. With `kLone`, the last vector is such a pixel, and its
// channels run along the lanes: one multiply-add in place of six.

constexpr Index kWeightsAhead = 512;

template <class In, class Out, int kRows, int kVectors, bool kLone>
LIT_SHIFT_INLINE void packed_tile(const PackedProduct& job, const float*& weight, Index m, Index p) {
  constexpr int kWhole = kVectors - kLone;
  Vec acc[kRows][kVectors], lone = Whole().load(weight);
  LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) {
    LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) acc[r][v] = splat(weight[r]);
  }
  weight += kPackedChannels;
  const Rows* source = job.sources;
  do {
    const Index pitch = source->pitch;
    const float* row = source->first + p;
    const float* const end = weight + source->count * kPackedChannels;
    do {
      __builtin_prefetch(weight + kWeightsAhead);
      Vec x[kWhole];
      LIT_SHIFT_UNROLL for (int v = 0; v < kWhole; ++v) x[v] = Whole().load(row + v * kLanes);
      LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec w = splat(weight[r]);
        LIT_SHIFT_UNROLL for (int v = 0; v < kWhole; ++v) {
          acc[r][v] = In::add_product(acc[r][v], w, x[v]);
        }
      }
      if (kLone) lone = In::add_product(lone, Whole().load(weight), splat(row[kWhole * kLanes]));
      row += pitch;
    } while ((weight += kPackedChannels) != end);
  } while (++source != job.sources + job.source_count);
  if constexpr (kLone) {
    LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) acc[r][kWhole] = splat(lone[r]);
  }

  constexpr int kStep = Out::kChannels;
  const Index pitch = job.dst_pitch, start = m / kStep * pitch + p;
  if (const float* residual = job.residual) {
    LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) {
      LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Vec words = Whole().load(residual + start + r / kStep * pitch + v * kLanes);
        acc[r][v] += Out::channel(words, r % kStep);
      }
    }
  }
  float* dst = job.dst + start;
  LIT_SHIFT_UNROLL for (int r = 0; r < kRows; r += kStep, dst += pitch) {
    LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
      Whole().store(dst + v * kLanes, Out::join(relu(acc[r][v]), relu(acc[r + kStep - 1][v])));
    }
  }
}

// Calls body(Int<n>), where n is a multiple of kStep up to kMost.
template <int kMost, int kStep, class Body>
LIT_SHIFT_INLINE void with_constant(Index n, Body body) {
  if constexpr (kMost > kStep)
    if (n < kMost) return with_constant<kMost - kStep, kStep>(n, body);
  body(Int<kMost>());
}

template <class In, class Out, int kVectors, bool kLone = false>
__attribute__((noinline)) void packed_channels(const PackedProduct& job, Index p) {
  const float* weight = job.weights;
  for (Index m = 0; m < job.channels; m += kPackedChannels) {
    with_constant<kPackedChannels, Out::kChannels>(job.channels - m, [&](auto rows) LIT_SHIFT_LAMBDA {
      packed_tile<In, Out, decltype(rows)::value, kVectors, kLone>(job, weight, m, p);
    });
  }
}

template <class In, class Out>
void multiply_packed(const PackedProduct& job) {
  constexpr int kMost = kRegisters / 8;
  for (Index p = 0, left = ceil_div(job.pixels, kLineWords) * kLineWords / kLanes; left;) {
    if constexpr (kMost == 4)
      if (job.pixels - p == 3 * kLanes + 1) return packed_channels<In, Out, 4, true>(job, p);
    // Five and six vectors run faster as 3 + 2 and 3 + 3 than with a tile of four.
    const Index width = kMost == 4 && (left == 5 || left == 6) ? 3 : std::min<Index>(left, kMost);
    with_constant<kMost, kLanes == kLineWords ? 1 : 2>(width, [&](auto vectors) LIT_SHIFT_LAMBDA {
      packed_channels<In, Out, decltype(vectors)::value>(job, p);
    });
    p += width * kLanes, left -= width;
  }
}
