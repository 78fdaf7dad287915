// The GEMM of inference:  dst[m][p] = relu(bias[m] + sum_k weight[m][k] * src[k][p] + residual[m][p]).
//
// Layout. Maps are the rows of words of network.h. The weights are packed in panels of 6 output channels,
// each [1 + depth, 6] with the biases first. So they are one stream in the order of their use, which is
// fetched well ahead, because at batch 1 each is used only a few times.
//
// Tiling. Pixels run along the lanes, and a tile of 6 channels x 4 vectors (x 2 with 16 registers) keeps
// its sums in registers. A 7x7 map is three vectors and one pixel. With `kOddPixel`, the last vector is
// such a pixel, and its channels run along the lanes: one multiply-add in place of six.

constexpr Index kWeightsAhead = 512;

template <class In, class Out, int kRows, int kVectors, bool kOddPixel>
LIT_SHIFT_INLINE void packed_tile(const PackedGemmArgs& args, const float*& weight, Index m, Index p) {
  constexpr int kWhole = kVectors - kOddPixel;
  Vec acc[kRows][kVectors], odd_pixel = Unmasked().load(weight);
  LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) {
    LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) acc[r][v] = splat(weight[r]);
  }
  weight += kPackedChannels;
  const Rows* source = args.sources;
  do {
    const Index pitch = source->pitch;
    const float* row = source->first + p;
    const float* const end = weight + source->count * kPackedChannels;
    do {
      __builtin_prefetch(weight + kWeightsAhead);
      Vec x[kWhole];
      LIT_SHIFT_UNROLL for (int v = 0; v < kWhole; ++v) x[v] = Unmasked().load(row + v * kLanes);
      LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec w = splat(weight[r]);
        LIT_SHIFT_UNROLL for (int v = 0; v < kWhole; ++v) {
          acc[r][v] = In::add_product(acc[r][v], w, x[v]);
        }
      }
      if (kOddPixel) odd_pixel = In::add_product(odd_pixel, Unmasked().load(weight), splat(row[kWhole * kLanes]));
      row += pitch;
    } while ((weight += kPackedChannels) != end);
  } while (++source != args.sources + args.source_count);
  if constexpr (kOddPixel) {
    LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) acc[r][kWhole] = splat(odd_pixel[r]);
  }

  constexpr int kStep = Out::kChannels;
  const Index pitch = args.dst_pitch, start = m / kStep * pitch + p;
  if (const float* residual = args.residual) {
    LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) {
      LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Vec words = Unmasked().load(residual + start + r / kStep * pitch + v * kLanes);
        acc[r][v] += Out::channel(words, r % kStep);
      }
    }
  }
  float* dst = args.dst + start;
  LIT_SHIFT_UNROLL for (int r = 0; r < kRows; r += kStep, dst += pitch) {
    LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
      Unmasked().store(dst + v * kLanes, Out::join(relu(acc[r][v]), relu(acc[r + kStep - 1][v])));
    }
  }
}

// Calls body(Int<n>), where n is a multiple of kStep up to kMax.
template <int kMax, int kStep, class Body>
LIT_SHIFT_INLINE void with_constant(Index n, Body body) {
  if constexpr (kMax > kStep)
    if (n < kMax) return with_constant<kMax - kStep, kStep>(n, body);
  body(Int<kMax>());
}

template <class In, class Out, int kVectors, bool kOddPixel = false>
__attribute__((noinline)) void packed_channels(const PackedGemmArgs& args, Index p) {
  const float* weight = args.weights;
  for (Index m = 0; m < args.channels; m += kPackedChannels) {
    with_constant<kPackedChannels, Out::kChannels>(args.channels - m, [&](auto rows) LIT_SHIFT_LAMBDA {
      packed_tile<In, Out, decltype(rows)::value, kVectors, kOddPixel>(args, weight, m, p);
    });
  }
}

template <class In, class Out>
void packed_gemm(const PackedGemmArgs& args) {
  constexpr int kMax = kRegisters / 8;
  for (Index p = 0, left = ceil_div(args.pixels, kLineWords) * kLineWords / kLanes; left;) {
    if constexpr (kMax == 4)
      if (args.pixels - p == 3 * kLanes + 1) return packed_channels<In, Out, 4, true>(args, p);
    // Five and six vectors run faster as 3 + 2 and 3 + 3 than with a tile of four.
    const Index width = kMax == 4 && (left == 5 || left == 6) ? 3 : std::min<Index>(left, kMax);
    with_constant<kMax, kLanes == kLineWords ? 1 : 2>(width, [&](auto vectors) LIT_SHIFT_LAMBDA {
      packed_channels<In, Out, decltype(vectors)::value>(args, p);
    });
    p += width * kLanes, left -= width;
  }
}
