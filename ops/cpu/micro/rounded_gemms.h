// The GEMMs of training, with both factors rounded to bfloat16. Sums and maps stay float32.
//
// A multiply-add takes two neighbouring terms of a sum from one word. So each call first rounds its factors
// into such words, in cache, and then runs the float32 tiles at half the depth.

// A word for every two columns.
LIT_SHIFT_INLINE void pair_columns(const float* x, Index columns, float* out) {
  const auto round = [&](Index j, auto low, auto high) LIT_SHIFT_LAMBDA {
    Unmasked().store(out + j / 2, Vec(_mm512_cvtne2ps_pbh(high.load(x + j + kLanes), low.load(x + j))));
  };
  Index j = 0;
  for (; j + 2 * kLanes <= columns; j += 2 * kLanes) round(j, Unmasked(), Unmasked());
  if (j < columns) round(j, Masked(columns - j), Masked(columns - j - kLanes));
}

// A word for every two rows. `out` may be `x`, or lie before it.
template <class Rows>
LIT_SHIFT_INLINE void pair_rows(Rows x, Index rows, Index columns, MutableRows out) {
  for (Index i = 0; i < rows; i += 2) {
    const bool both = i + 1 < rows;
    const float *even = x[i], *odd = x[i + both];
    float* to = out[i / 2];
    for_vectors(0, columns, [&](Index j, auto lanes) LIT_SHIFT_LAMBDA {
      Unmasked().store(to + j, Bfloat16Words::join(lanes.load(even + j), both ? lanes.load(odd + j) : Vec{}));
    });
  }
}

// A table's rows, from a pixel on.
struct RowsFrom {
  const float* const* table;
  Index pixel;

  LIT_SHIFT_INLINE const float* operator[](Index row) const { return table[row] + pixel; }
};

// One of the weight's strides is 1.
void rounded_gemm(const GemmArgs& given) {
  GemmArgs args = given;
  args.depth = ceil_div(given.depth, 2);
  if (given.depth_stride == 1) {
    const MutableRows weight = word_rows(0, args.rows, args.depth);
    for (Index m = 0; m < args.rows; ++m) pair_columns(given.weight + m * given.row_stride, given.depth, weight[m]);
    args.weight = weight.data, args.row_stride = weight.pitch;
  } else {
    const MutableRows weight = word_rows(0, args.depth, args.rows);
    pair_rows(ConstRows{given.weight, given.depth_stride}, given.depth, args.rows, weight);
    args.weight = weight.data, args.depth_stride = weight.pitch;
  }
  const MutableRows src = word_rows(1, args.depth, std::min(args.pixels, kGemmRun));
  args.src = row_table(src, args.depth);
  gemm<Bfloat16Words>(args, [&](Index first, Index count) LIT_SHIFT_LAMBDA {
    pair_rows(RowsFrom{given.src, first}, given.depth, count, src);
    return Index{0};
  });
}

void rounded_weight_grad(const WeightGradArgs& given) {
  const Index a_rows = given.samples * given.a_rows, rows = a_rows + given.samples * given.b_rows;
  const MutableRows words = word_rows(0, rows, ceil_div(std::min(given.pixels, kFloat32Span), 2));
  WeightGradArgs args = given;
  args.a = row_table(words, rows), args.b = args.a + a_rows;
  for (Index first = 0; first < given.pixels; first += kFloat32Span) {
    const Index count = std::min(kFloat32Span, given.pixels - first);
    for (Index r = 0; r < rows; ++r)
      pair_columns((r < a_rows ? given.a[r] : given.b[r - a_rows]) + first, count, words[r]);
    args.pixels = round_up(ceil_div(count, 2), kLanes);
    weight_grad<Bfloat16Words>(args);
  }
}

void rounded_conv(const ConvArgs& given) {
  ConvArgs args = given;
  args.depth = ceil_div(given.depth, 2);
  const MutableRows x = word_rows(0, args.rows, args.depth);
  for (Index i = 0; i < args.rows; ++i) pair_columns(args.x[args.x_picks ? args.x_picks[i] : i], given.depth, x[i]);
  args.x = x, args.x_picks = nullptr;
  conv<Bfloat16Words>(args);
}

void rounded_outer_products(const OuterProductArgs& given) {
  OuterProductArgs args = given;
  args.depth = ceil_div(given.depth, 2);
  const auto rounded = [&](Index slot, ConstRows x, Index columns) LIT_SHIFT_LAMBDA {
    const MutableRows words = word_rows(slot, args.depth, columns);
    pair_rows(x, given.depth, columns, words);
    return words;
  };
  args.b = rounded(0, given.b, given.columns);
  args.a = given.lower ? args.b : rounded(1, given.a, given.rows);
  outer_products<Bfloat16Words>(args);
}

void rounded_pack(const float* weight, bool transposed, Index depth, Index columns, float* packed) {
  avx512::kMicro.nhwc.pack(weight, transposed, depth, columns, packed);
  for_panels(columns, [&](Index j, auto vectors, auto) LIT_SHIFT_LAMBDA {
    constexpr Index kPitch = decltype(vectors)::value * kLanes;
    pair_rows(ConstRows{packed + j * depth, kPitch}, depth, kPitch, {packed + j * ceil_div(depth, 2), kPitch});
  });
}
