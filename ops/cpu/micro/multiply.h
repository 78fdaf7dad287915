// A 1x1 convolution over row pointers; `Product` has the formula.
//
// Pixels run along the lanes and weights are broadcast, so rows may start at any address. A tile
// of 6 rows x 4 vectors (x 2 with 16 registers) keeps its sums in registers and does 24
// multiply-adds for 4 vector loads. Row tiles are the inner loop, so the source pixels stay in L1.

constexpr int kTileVectors = kRegisters / 8;

template <int kRows, int kVectors, class Lanes>
void multiply_tile(const Product& job, Index m, Index p) {
  auto ahead = Prefetch::take(job.prefetch, job.depth, &job);
  Lanes lanes[kVectors];
  Vec acc[kRows][kVectors];
  LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) lanes[v] = Lanes(job.pixels - p - v * kLanes);
  LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) {
    const Vec bias = job.bias ? splat(job.bias[m + r]) : Vec{};
    LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) acc[r][v] = bias;
  }

  const Index row_step = job.row_step, depth_step = job.depth_step;
  const float* weight = job.weight + m * row_step;
  const float* const* src = job.src;
  const float* const* const end = src + job.depth;
  do {
    ahead.advance();
    Vec x[kVectors];
    const float* row = *src + p;
    LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) x[v] = lanes[v].load(row + v * kLanes);
    LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vec w = splat(weight[r * row_step]);
      LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) acc[r][v] += w * x[v];
    }
    weight += depth_step;
  } while (++src != end);

  const auto each = [&](auto step) LIT_SHIFT_LAMBDA {
    LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) {
      LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
        step(m + r, p + v * kLanes, lanes[v], acc[r][v]);
      }
    }
  };
  const float* const* const gate = job.gate;
  float* const* const dst = job.dst;
  if (job.relu) each([&](Index, Index, Lanes, Vec& y) LIT_SHIFT_LAMBDA { y = relu(y); });
  if (gate) {
    each([&](Index r, Index i, Lanes at, Vec& y) LIT_SHIFT_LAMBDA {
      y = gated(y, at.load(gate[r] + i));
    });
  }
  // Rows that add may overlap, so each is stored before the next is loaded.
  LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) {
    float* row = dst[m + r] + p;
    if (job.add || (job.add_row && job.add_row[m + r])) {
      LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
        acc[r][v] += lanes[v].load(row + v * kLanes);
      }
    }
    LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) lanes[v].store(row + v * kLanes, acc[r][v]);
  }
}

// All rows of `tiles` tiles of pixels, from p on.
template <int kVectors, class Lanes>
void multiply_pixels(const Product& job, Index p, Index tiles = 1) {
  for_row_tiles<6>(job.rows, [&](Index m, auto rows) {
    for (Index t = 0; t < tiles; ++t)
      multiply_tile<decltype(rows)::value, kVectors, Lanes>(job, m, p + t * kVectors * kLanes);
  });
}

void multiply(const Product& job) {
  constexpr Index kTile = kTileVectors * kLanes;
  // A shallow product is bound by its stores, which are faster in longer runs.
  const Index run = job.depth <= 24 ? 256 / kTile : 1;
  Index p = 0;
  while (const Index tiles = std::min(run, (job.pixels - p) / kTile)) {
    multiply_pixels<kTileVectors, Whole>(job, p, tiles);
    p += tiles * kTile;
  }
  if (job.pixels - p > kTile / 2) return multiply_pixels<kTileVectors, Partial>(job, p);
  for (; p < job.pixels; p += kLanes) multiply_pixels<1, Partial>(job, p);
}
