// All dot products between two sets of rows: weight gradients and covariances. `Correlation` has
// the formula.
//
// A tile of 6 x 4 rows (3 x 4 with 16 registers) holds one vector of partial sums per pair. It runs
// over several samples before summing across lanes, which would otherwise dominate on small planes.
// Long planes are cut into spans that stay in cache, and spans are added in float64.

constexpr int kCorrelateRows = kRegisters == 32 ? 6 : 3;

template <int kRows>
void correlate_tile(const Correlation& job, Index i, Index j, Index begin, Index end) {
  const Index columns = std::min<Index>(4, job.b_rows - j);
  auto ahead = Prefetch::take(job.prefetch, job.samples * ceil_div(end - begin, kLanes), &job);
  Vec acc[kRows][4] = {};
  for (Index s = 0; s < job.samples; ++s) {
    const float *a[kRows], *b[4];
    LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) a[r] = job.a[s * job.a_rows + i + r];
    LIT_SHIFT_UNROLL for (int c = 0; c < 4; ++c) {
      b[c] = job.b[s * job.b_rows + j + std::min<Index>(c, columns - 1)];
    }
    for_vectors(begin, end, [&](Index p, auto lanes) LIT_SHIFT_LAMBDA {
      ahead.advance();
      Vec x[kRows];
      LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) x[r] = lanes.load(a[r] + p);
      LIT_SHIFT_UNROLL for (int c = 0; c < 4; ++c) {
        const Vec y = lanes.load(b[c] + p);
        LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) acc[r][c] += x[r] * y;
      }
    });
  }
  LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) {
    const Quad sums = sum_four(acc[r][0], acc[r][1], acc[r][2], acc[r][3]);
    double* out = job.out + (i + r) * job.b_rows + j;
    if (columns == 4) {
      for (int c = 0; c < 4; ++c) out[c] += sums[c];
    } else {
      for (int c = 0; c < columns; ++c) out[c] += sums[c];
    }
  }
}

void correlate(const Correlation& job) {
  for (Index begin = 0; begin < job.pixels; begin += kSpan) {
    const Index end = std::min(begin + kSpan, job.pixels);
    for_row_tiles<kCorrelateRows>(job.a_rows, [&](Index i, auto rows) {
      constexpr int kRows = decltype(rows)::value;
      const Index last = job.lower ? i + kRows : job.b_rows;
      for (Index j = 0; j < last; j += 4) correlate_tile<kRows>(job, i, j, begin, end);
    });
  }
}
