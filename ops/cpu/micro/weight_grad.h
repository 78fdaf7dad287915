// The GEMM that sums over pixels: a weight's gradient, or with a = b a covariance (BLAS's syrk):
//   out[i][j] += sum over the samples s and pixels p of a[s][i][p] * b[s][j][p].
//
// Layout. a and b are arrays of row pointers, [samples, rows], and a row is a channel's consecutive
// pixels. out is row-major float64.
//
// Tiling. Pixels run along the lanes, and a tile of 6 x 4 rows (3 x 4 with 16 registers) holds one vector
// of partial sums for each pair. It runs over several samples before summing across lanes, which would
// otherwise dominate on small planes. Long planes are cut into spans that stay in cache, and spans are
// added in float64.

constexpr int kWeightGradRows = kRegisters == 32 ? 6 : 3;

template <class Word, int kRows>
void weight_grad_tile(const WeightGradArgs& args, Index i, Index j, Index begin, Index end) {
  const Index columns = std::min<Index>(4, args.b_rows - j);
  auto ahead = Prefetch::take(args.prefetch, args.samples * ceil_div(end - begin, kLanes) * Word::kChannels, &args);
  Vec acc[kRows][4] = {};
  for (Index s = 0; s < args.samples; ++s) {
    const float *a[kRows], *b[4];
    LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) a[r] = args.a[s * args.a_rows + i + r];
    LIT_SHIFT_UNROLL for (int c = 0; c < 4; ++c) {
      b[c] = args.b[s * args.b_rows + j + std::min<Index>(c, columns - 1)];
    }
    for_vectors(begin, end, [&](Index p, auto lanes) LIT_SHIFT_LAMBDA {
      ahead.advance(Word::kChannels);
      Vec x[kRows];
      LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) x[r] = lanes.load(a[r] + p);
      LIT_SHIFT_UNROLL for (int c = 0; c < 4; ++c) {
        const Vec y = lanes.load(b[c] + p);
        LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) acc[r][c] = Word::add_product(acc[r][c], x[r], y);
      }
    });
  }
  LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) {
    const Vec4 sums = sum_four(acc[r][0], acc[r][1], acc[r][2], acc[r][3]);
    double* out = args.out + (i + r) * args.b_rows + j;
    if (columns == 4) {
      for (int c = 0; c < 4; ++c) out[c] += sums[c];
    } else {
      for (int c = 0; c < columns; ++c) out[c] += sums[c];
    }
  }
}

template <class Word>
void weight_grad(const WeightGradArgs& args) {
  for (Index begin = 0; begin < args.pixels; begin += kFloat32Span) {
    const Index end = std::min(begin + kFloat32Span, args.pixels);
    for_row_tiles<kWeightGradRows>(args.a_rows, [&](Index i, auto rows) {
      constexpr int kRows = decltype(rows)::value;
      const Index last = args.lower ? i + kRows : args.b_rows;
      for (Index j = 0; j < last; j += 4) weight_grad_tile<Word, kRows>(args, i, j, begin, end);
    });
  }
}
