// The two GEMMs of the channels-last blocks; nhwc.h has their formulas.
//
// Layout. The columns of the result and of the right factor are channels, and run along the lanes. The left
// factor is broadcast, so its rows may lie anywhere. A weight's gradient is a sum of outer products, one for
// each pixel, so nothing is ever summed across lanes.
//
// Tiling. A panel of the right factor is three vectors wide and about 20 kB, so that it stays in L1 while the
// left factor streams past it. A tile of 4 rows (8 with 32 registers) keeps its sums in registers.

// A narrow panel takes more rows, for enough sums to hide the multiply-add's latency.
template <int kVectors>
constexpr int kPanelRows = kRegisters == 32 || kVectors == 1 ? 8 : 12 / kVectors;
constexpr Index kStepWords = kPanelRows<3> * 3 * kLanes;  // that one step of the inner loop multiplies
constexpr Index kPanelDepth = kLanes == 16 ? 128 : 224;

// Calls body(first column, Int<vectors>, the last vector's lanes) for panels that cover the columns.
template <class Body>
LIT_SHIFT_INLINE void for_panels(Index columns, Body body) {
  for (Index j = 0; j < columns;) {
    const auto run = [&](auto vectors) LIT_SHIFT_LAMBDA {
      const Index last = columns - j - (vectors - 1) * kLanes;
      last < kLanes ? body(j, vectors, Masked(last)) : body(j, vectors, Unmasked());
      j += vectors * kLanes;
    };
    const Index left = ceil_div(columns - j, kLanes);
    left == 1 ? run(Int<1>()) : left == 2 || left == 4 ? run(Int<2>()) : run(Int<3>());
  }
}

// Calls body(first row, Int<height>) for tiles that cover rows [i, rows), and prefetches for each.
template <int kRows, class Body>
LIT_SHIFT_INLINE void for_panel_tiles(Index i, Index rows, Prefetch* prefetch, Index depth, Body body) {
  const Index lines = prefetch ? prefetch->lines_for(depth) : 0;
  for (; i + kRows <= rows; i += kRows) {
    if (lines) prefetch->fetch(lines);
    body(i, Int<kRows>());
  }
  for (; i + 2 <= rows; i += 2) body(i, Int<2>());
  if (i < rows) body(i, Int<1>());
}

template <class Word, int kRows, int kVectors>
struct PanelTile {
  Vec sums[kRows][kVectors];

  LIT_SHIFT_INLINE explicit PanelTile(const float* bias) {
    LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vec first = bias ? Unmasked().load(bias + v * kLanes) : Vec{};
      LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) sums[r][v] = first;
    }
  }

  // sums[r] += a(r, k * a_step) * b[k], for k < depth. With 16 registers, g++ spills sums if this is unrolled.
  template <class Left>
  LIT_SHIFT_INLINE void accumulate(Left a, Index a_step, ConstRows b, Index depth) {
    Index at = 0;
    const float* const end = b[depth];
    do {
      Vec y[kVectors];
      LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) y[v] = Unmasked().load(b.data + v * kLanes);
      LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec x = splat(a(r, at));
        LIT_SHIFT_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Word::add_product(sums[r][v], x, y[v]);
      }
      at += a_step;
    } while ((b.data += b.pitch) != end);
  }

  // Stores result(sum, r, column, lanes) at row(r).
  template <class Row, class Last, class Result>
  LIT_SHIFT_INLINE void store(Row row, Last last, Result result) const {
    LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) {
      float* const out = row(r);
      const auto put = [&](int v, auto lanes) LIT_SHIFT_LAMBDA {
        lanes.store(out + v * kLanes, result(sums[r][v], r, v * kLanes, lanes));
      };
      LIT_SHIFT_UNROLL for (int v = 0; v < kVectors - 1; ++v) put(v, Unmasked());
      put(kVectors - 1, last);
    }
  }

  template <class Row, class Last>
  LIT_SHIFT_INLINE void add(Row row, Last last) const {
    store(row, last, [&](Vec y, int r, int j, auto lanes) LIT_SHIFT_LAMBDA { return y + lanes.load(row(r) + j); });
  }

  template <class Row>
  LIT_SHIFT_INLINE void prefetch(Row row) const {
    LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) {
      __builtin_prefetch(row(r)), __builtin_prefetch(row(r) + kVectors * kLanes - 1);
    }
  }
};

// The arguments start at the panel. They are a copy, which no store can alias.
template <class Word, int kVectors, class Last>
__attribute__((noinline)) void conv_panel(const ConvArgs args, Last last) {
  constexpr int kHeight = kPanelRows<kVectors>;
  for_panel_tiles<kHeight>(0, args.rows, args.prefetch, args.depth, [&](Index i, auto height) LIT_SHIFT_LAMBDA {
    constexpr int kRows = height;
    const float* x[kRows];
    LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) x[r] = args.x[args.x_picks ? args.x_picks[i + r] : i + r];
    const auto row = [&](int r) LIT_SHIFT_LAMBDA { return args.c[args.c_picks ? args.c_picks[i + r] : i + r]; };
    PanelTile<Word, kRows, kVectors> tile(args.bias);
    if (args.epilogue == Epilogue::kAdd) tile.prefetch(row);
    tile.accumulate([&](int r, Index k) LIT_SHIFT_LAMBDA { return x[r][k]; }, 1, {args.weight, kVectors * kLanes},
                    args.depth);
    switch (args.epilogue) {
      case Epilogue::kAdd: return tile.add(row, last);
      case Epilogue::kStore: return tile.store(row, last, [](Vec y, auto...) LIT_SHIFT_LAMBDA { return y; });
      case Epilogue::kRelu: return tile.store(row, last, [](Vec y, auto...) LIT_SHIFT_LAMBDA { return relu(y); });
      case Epilogue::kReluGrad:
        return tile.store(row, last, [&](Vec y, int r, int j, auto lanes) LIT_SHIFT_LAMBDA {
          return relu_backward(y, lanes.load(args.relu_out[i + r] + j));
        });
    }
  });
}

template <class Word>
void conv(const ConvArgs& args) {
  // A ReLU needs the whole sum at once.
  const bool splits = args.epilogue == Epilogue::kStore || args.epilogue == Epilogue::kAdd;
  const Index span = splits ? ceil_div(args.depth, ceil_div(args.depth, kPanelDepth)) : args.depth;
  for (Index k = 0; k < args.depth; k += span) {
    for_panels(args.columns, [&](Index j, auto vectors, auto last) LIT_SHIFT_LAMBDA {
      ConvArgs panel = args;
      panel.x = args.x.at(0, k), panel.c = args.c.at(0, j);
      panel.weight += j * args.depth + k * vectors * kLanes;
      panel.depth = std::min(span, args.depth - k);
      panel.bias = args.bias && k == 0 ? args.bias + j : nullptr;
      if (k > 0) panel.epilogue = Epilogue::kAdd;
      if (args.relu_out.data) panel.relu_out = args.relu_out.at(0, j);
      conv_panel<Word, vectors>(panel, last);
    });
  }
}

template <class Word, int kVectors, class Last>
__attribute__((noinline)) void outer_products_panel(const OuterProductArgs args, Index j, Last last) {
  const Index first = args.lower ? j : 0;
  constexpr int kHeight = kPanelRows<kVectors>;
  for_panel_tiles<kHeight>(first, args.rows, args.prefetch, args.depth, [&](Index i, auto height) LIT_SHIFT_LAMBDA {
    const auto row = [&](int r) LIT_SHIFT_LAMBDA { return args.c[i + r] + j; };
    const float* a = args.a.data + i;
    PanelTile<Word, height, kVectors> tile(nullptr);
    tile.prefetch(row);
    tile.accumulate([&](int r, Index at) LIT_SHIFT_LAMBDA { return a[at + r]; }, args.a.pitch, args.b.at(0, j),
                    args.depth);
    tile.add(row, last);
  });
}

// The depth is a chunk's rows, which a panel can hold.
template <class Word>
void outer_products(const OuterProductArgs& args) {
  for_panels(args.columns, [&](Index j, auto vectors, auto last) LIT_SHIFT_LAMBDA {
    outer_products_panel<Word, vectors>(args, j, last);
  });
}
