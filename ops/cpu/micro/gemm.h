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
constexpr Index kGemmRun = 256;

// Rows of `words` words, in this thread's scratch. Their pitch spreads them over the sets of the cache.
LIT_SHIFT_INLINE MutableRows word_rows(Index slot, Index rows, Index words) {
  return {thread_scratch(slot, rows * pitch_of(words)), pitch_of(words)};
}

LIT_SHIFT_INLINE const float* const* row_table(ConstRows x, Index rows) {
  auto** table = reinterpret_cast<const float**>(thread_scratch(2, rows * sizeof(float*) / sizeof(float)));
  for (Index i = 0; i < rows; ++i) table[i] = x[i];
  return table;
}

// Pixel p is at `from` in the rows of src.
template <class Word, int kRows, int kVectors, class Lanes>
void gemm_tile(const GemmArgs& args, Index m, Index p, Index from) {
  auto ahead = Prefetch::take(args.prefetch, args.depth * Word::kChannels, &args);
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
    ahead.advance(Word::kChannels);
    Vec x[kVectors];
    const float* row = *src + from;
    LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) x[v] = lanes[v].load(row + v * kLanes);
    LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vec w = splat(weight[r * row_stride]);
      LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) acc[r][v] = Word::add_product(acc[r][v], w, x[v]);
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
template <class Word, int kVectors, class Lanes>
void gemm_pixels(const GemmArgs& args, Index p, Index from, Index tiles = 1) {
  for_row_tiles<6>(args.rows, [&](Index m, auto rows) {
    for (Index i = 0; i < tiles * kVectors * kLanes; i += kVectors * kLanes)
      gemm_tile<Word, decltype(rows)::value, kVectors, Lanes>(args, m, p + i, from + i);
  });
}

// Before each run of at most kGemmRun pixels, prepare(first, count) returns where they start in the rows of src.
template <class Word, class Prepare>
LIT_SHIFT_INLINE void gemm(const GemmArgs& args, Prepare prepare) {
  constexpr Index kTile = kTileVectors * kLanes;
  // A shallow product is bound by its stores, which are faster in longer runs.
  const Index run = (args.depth <= 24 ? kGemmRun : 64) / kTile;
  Index p = 0;
  while (const Index tiles = std::min(run, (args.pixels - p) / kTile)) {
    gemm_pixels<Word, kTileVectors, Unmasked>(args, p, prepare(p, tiles * kTile), tiles);
    p += tiles * kTile;
  }
  const Index rest = args.pixels - p, from = prepare(p, rest);
  if (rest > kTile / 2) return gemm_pixels<Word, kTileVectors, Masked>(args, p, from);
  for (Index i = 0; i < rest; i += kLanes) gemm_pixels<Word, 1, Masked>(args, p + i, from + i);
}

// Rows a multiple of 4 kB apart, as a 32x32 map's are, share a set of L1, which holds only eight. AVX2's
// narrow tiles would then load all from L2, for each tile of rows. So each run of them is first copied apart.
LIT_SHIFT_INLINE bool rows_collide(const GemmArgs& args) {
  if (kLanes != 8 || args.depth <= 8 || args.rows <= 6) return false;
  return (reinterpret_cast<std::uintptr_t>(args.src[1]) - reinterpret_cast<std::uintptr_t>(args.src[0])) % 4096 == 0;
}

inline void float32_gemm(const GemmArgs& given) {
  GemmArgs args = given;
  const bool copies = rows_collide(given);
  const MutableRows copy = copies ? word_rows(1, args.depth, kGemmRun) : MutableRows{};
  if (copies) args.src = row_table(copy, args.depth);
  gemm<Float32Words>(args, [&](Index first, Index count) LIT_SHIFT_LAMBDA {
    if (!copies) return first;
    for (Index k = 0; k < args.depth; ++k) {
      const float* from = given.src[k] + first;
      float* to = copy[k];
      for_vectors(0, count, [&](Index i, auto lanes) LIT_SHIFT_LAMBDA {
        Unmasked().store(to + i, lanes.load(from + i));
      });
    }
    return Index{0};
  });
}
