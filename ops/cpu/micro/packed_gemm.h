// The GEMM of inference:  dst[m][p] = bias[m] + sum_k weight[m][k] * src[k][p] + residual[m][p],  and any ReLU.
//
// Layout. Maps are the rows of words of network.h. The weights are packed in panels of 6 output channels,
// each [1 + depth, 6] with the biases first. So they are one stream in the order of their use, which is
// fetched well ahead, because at batch 1 each is used only a few times.
//
// Tiling. Pixels run along the lanes, and a tile of 6 channels x 4 vectors (x 2 with 16 registers) keeps
// its sums in registers. A 7x7 map is three vectors and one pixel. With `kOddPixel`, the last vector is
// such a pixel, and its channels run along the lanes: one multiply-add in place of six. AVX2 has no
// register to spare for that, so the last pixel of a 7x7 map, or the last four of 14x14, get their own pass.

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
  if (args.relu) {  // a branch, since a maximum takes the place of a multiply-add
    LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) {
      LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) acc[r][v] = relu(acc[r][v]);
    }
  }
  LIT_SHIFT_UNROLL for (int r = 0; r < kRows; r += kStep, dst += pitch) {
    LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
      Unmasked().store(dst + v * kLanes, Out::join(acc[r][v], acc[r + kStep - 1][v]));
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

#if LIT_SHIFT_LANES == 8
// A few float32 pixels, with a panel's channels along the lanes. Several panels hide the sums' latency.
template <int kPixels>
__attribute__((noinline)) void packed_pixels(const PackedGemmArgs& args, Index p) {
  constexpr int kPanels = kPixels == 1 ? 4 : 2;
  const Index panel_words = (1 + args.depth()) * kPackedChannels, last = (args.channels - 1) / kPackedChannels;
  for (Index first = 0; first <= last; first += kPanels) {
    const float* panels[kPanels];
    Vec acc[kPanels][kPixels];
    LIT_SHIFT_UNROLL for (int n = 0; n < kPanels; ++n) {
      panels[n] = args.weights + std::min(first + n, last) * panel_words;
      LIT_SHIFT_UNROLL for (int i = 0; i < kPixels; ++i) acc[n][i] = Unmasked().load(panels[n]);
    }
    Index at = kPackedChannels;
    for (const Rows* source = args.sources; source != args.sources + args.source_count; ++source) {
      for (Index r = 0; r < source->count; ++r, at += kPackedChannels) {
        const float* row = source->first + r * source->pitch + p;
        LIT_SHIFT_UNROLL for (int n = 0; n < kPanels; ++n) {
          LIT_SHIFT_UNROLL for (int i = 0; i < kPixels; ++i) acc[n][i] += Unmasked().load(panels[n] + at) * row[i];
        }
      }
    }
    LIT_SHIFT_UNROLL for (int n = 0; n < kPanels; ++n) {
      LIT_SHIFT_UNROLL for (int c = 0; c < kPackedChannels; ++c) {
        const Index m = (first + n) * kPackedChannels + c, to = m * args.dst_pitch + p;
        if (m >= args.channels) return;
        Vec4 sums = {};
        LIT_SHIFT_UNROLL for (int i = 0; i < kPixels; ++i) sums[i] = acc[n][i][c];
        if (args.residual) sums += _mm_loadu_ps(args.residual + to);
        if (args.relu) sums = Vec4{} > sums ? Vec4{} : sums;
        _mm_storeu_ps(args.dst + to, sums);
      }
    }
  }
}
#endif

template <class In, class Out>
void packed_gemm(const PackedGemmArgs& args) {
  constexpr int kMax = kRegisters / 8;
  for (Index p = 0, left = ceil_div(args.pixels, kLineWords) * kLineWords / kLanes; left;) {
#if LIT_SHIFT_LANES == 8
    if (args.pixels - p == 1) return packed_pixels<1>(args, p);
    if (args.pixels - p <= 4) return packed_pixels<4>(args, p);
#endif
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
