// The GEMM behind every 1x1 convolution and input gradient of training:
//   dst[m][p] = bias[m] + sum_k weight[m][k] * src[k][p],  with the epilogues of `GemmArgs`.
//
// Layout. src and dst are arrays of row pointers, as in XNNPACK's indirect GEMM, and a row is a channel's
// consecutive pixels. The weight has a stride for each index, so its transpose needs no copy.
//
// Tiling. Pixels run along the lanes and weights are broadcast, so rows may start at any address. A tile
// of 6 rows x 4 vectors (x 2 with 16 registers) keeps its sums in registers and does 24 multiply-adds for
// 4 vector loads. Row tiles are the inner loop, so the source pixels stay in L1.

constexpr int kTileVectors = kRegisters / 8;

template <int kRows, int kVectors, class Lanes>
void gemm_tile(const GemmArgs& args, Index m, Index p) {
  auto ahead = Prefetch::take(args.prefetch, args.depth, &args);
  Lanes lanes[kVectors];
  Vec acc[kRows][kVectors];
  LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) lanes[v] = Lanes(args.pixels - p - v * kLanes);
  LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) {
    const Vec bias = args.bias ? splat(args.bias[m + r]) : Vec{};
    LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) acc[r][v] = bias;
  }

  const Index row_stride = args.row_stride, depth_stride = args.depth_stride;
  const float* weight = args.weight + m * row_stride;
  const float* const* src = args.src;
  const float* const* const end = src + args.depth;
  do {
    ahead.advance();
    Vec x[kVectors];
    const float* row = *src + p;
    LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) x[v] = lanes[v].load(row + v * kLanes);
    LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vec w = splat(weight[r * row_stride]);
      LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) acc[r][v] += w * x[v];
    }
    weight += depth_stride;
  } while (++src != end);

  const auto each = [&](auto step) LIT_SHIFT_LAMBDA {
    LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) {
      LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
        step(m + r, p + v * kLanes, lanes[v], acc[r][v]);
      }
    }
  };
  const float* const* const relu_out = args.relu_out;
  float* const* const dst = args.dst;
  if (args.relu) each([&](Index, Index, Lanes, Vec& y) LIT_SHIFT_LAMBDA { y = relu(y); });
  if (relu_out) {
    each([&](Index r, Index i, Lanes at, Vec& y) LIT_SHIFT_LAMBDA {
      y = relu_backward(y, at.load(relu_out[r] + i));
    });
  }
  // Rows that add may overlap, so each is stored before the next is loaded.
  LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) {
    float* row = dst[m + r] + p;
    if (args.accumulate || (args.accumulate_row && args.accumulate_row[m + r])) {
      LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
        acc[r][v] += lanes[v].load(row + v * kLanes);
      }
    }
    LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) lanes[v].store(row + v * kLanes, acc[r][v]);
  }
}

// All rows of `tiles` tiles of pixels, from p on.
template <int kVectors, class Lanes>
void gemm_pixels(const GemmArgs& args, Index p, Index tiles = 1) {
  for_row_tiles<6>(args.rows, [&](Index m, auto rows) {
    for (Index t = 0; t < tiles; ++t)
      gemm_tile<decltype(rows)::value, kVectors, Lanes>(args, m, p + t * kVectors * kLanes);
  });
}

void gemm(const GemmArgs& args) {
  constexpr Index kTile = kTileVectors * kLanes;
  // A shallow product is bound by its stores, which are faster in longer runs.
  const Index run = args.depth <= 24 ? 256 / kTile : 1;
  Index p = 0;
  while (const Index tiles = std::min(run, (args.pixels - p) / kTile)) {
    gemm_pixels<kTileVectors, Unmasked>(args, p, tiles);
    p += tiles * kTile;
  }
  if (args.pixels - p > kTile / 2) return gemm_pixels<kTileVectors, Masked>(args, p);
  for (; p < args.pixels; p += kLanes) gemm_pixels<1, Masked>(args, p);
}
