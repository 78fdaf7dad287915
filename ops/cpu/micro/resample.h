// Strided sampling and average pooling of one row-major plane, and their transposes:
//   subsample  out[h][w] = x[h * stride][w * stride]
//   pool       out[h][w] = the sum of x[2h-1 .. 2h+1][2w-1 .. 2w+1] / 9, with zeros outside
//
// Stride 2 loads two vectors and splits them into even and odd lanes, or joins such a pair, because
// gathers and scatters are slow.

#if LIT_SHIFT_LANES == 16
#define LIT_SHIFT_EVENS 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define LIT_SHIFT_ODDS 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#define LIT_SHIFT_SLIDE 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30
#define LIT_SHIFT_ZIP_LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define LIT_SHIFT_ZIP_HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif LIT_SHIFT_LANES == 8
#define LIT_SHIFT_SLIDE 7, 8, 9, 10, 11, 12, 13, 14
#define LIT_SHIFT_ZIP_LOW 0, 8, 1, 9, 2, 10, 3, 11
#define LIT_SHIFT_ZIP_HIGH 4, 12, 5, 13, 6, 14, 7, 15
#else
#define LIT_SHIFT_EVENS 0, 2, 4, 6
#define LIT_SHIFT_ODDS 1, 3, 5, 7
#define LIT_SHIFT_SLIDE 3, 4, 5, 6
#define LIT_SHIFT_ZIP_LOW 0, 4, 1, 5
#define LIT_SHIFT_ZIP_HIGH 2, 6, 3, 7
#endif

#if defined(__clang__)
#define LIT_SHIFT_SHUFFLE(a, b, order) __builtin_shufflevector(a, b, order)
#else
#define LIT_SHIFT_SHUFFLE(a, b, order) __builtin_shuffle(a, b, IntVec{order})
#endif

// The even or the odd lanes of two vectors. For AVX2, GCC would cross each one's halves, which is slow on Zen.
template <bool kOdd, class V>
LIT_SHIFT_INLINE V alternate(V a, V b) {
#if LIT_SHIFT_LANES == 8
  return V(_mm256_permute4x64_pd(__m256d(_mm256_shuffle_ps(Vec(a), Vec(b), kOdd ? 0xdd : 0x88)), 0xd8));
#else
  return kOdd ? LIT_SHIFT_SHUFFLE(a, b, LIT_SHIFT_ODDS) : LIT_SHIFT_SHUFFLE(a, b, LIT_SHIFT_EVENS);
#endif
}

// Access to two vectors in a row, of which `count` floats exist.
template <class Low, class High = Low>
struct VectorPair {
  Low low;
  High high;
  LIT_SHIFT_INLINE explicit VectorPair(Index count) : low(count), high(count - kLanes) {}

  LIT_SHIFT_INLINE Vec load_evens(const float* p) const {
    return alternate<false>(low.load(p), high.load(p + kLanes));
  }

  LIT_SHIFT_INLINE void store(float* p, Vec evens, Vec odds) const {
    low.store(p, LIT_SHIFT_SHUFFLE(evens, odds, LIT_SHIFT_ZIP_LOW));
    high.store(p + kLanes, LIT_SHIFT_SHUFFLE(evens, odds, LIT_SHIFT_ZIP_HIGH));
  }

  LIT_SHIFT_INLINE void add_evens(float* p, Vec evens) const {
    const Vec first = low.load(p), second = high.load(p + kLanes);
    low.store(p, first + LIT_SHIFT_SHUFFLE(evens, Vec{}, LIT_SHIFT_ZIP_LOW));
    high.store(p + kLanes, second + LIT_SHIFT_SHUFFLE(evens, Vec{}, LIT_SHIFT_ZIP_HIGH));
  }
};

// Calls body(i, lanes, pair) for each vector of a halved row; `pair` covers columns from 2*i.
template <class Body>
LIT_SHIFT_INLINE void for_vector_pairs(Index width, Body body) {
  Index i = 0;
  for (; 2 * (i + kLanes) <= width; i += kLanes) body(i, Unmasked(), VectorPair<Unmasked>(0));
  const Index rest = width - 2 * i;
  // A row that ends at its last sampled column still fills a vector, and AVX2's masked stores are slow on Zen.
  if (rest == 2 * kLanes - 1) body(i, Unmasked(), VectorPair<Unmasked, Masked>(rest));
  else if (rest > 0) body(i, Masked((rest + 1) / 2), VectorPair<Masked>(rest));
}

void subsample(const float* x, Grid grid, Index pitch, float* out, Index out_pitch) {
  const Index rows = grid.out_height(), columns = grid.out_width();
  for (Index h = 0; h < rows; ++h, x += grid.stride * pitch, out += out_pitch) {
    if (grid.stride == 1) {
      for_vectors(0, columns, [&](Index i, auto lanes) LIT_SHIFT_LAMBDA {
        lanes.store(out + i, lanes.load(x + i));
      });
    } else if (grid.stride == 2) {
      for_vector_pairs(grid.width, [&](Index i, auto lanes, auto pair) LIT_SHIFT_LAMBDA {
        lanes.store(out + i, pair.load_evens(x + 2 * i));
      });
    } else {
      for (Index i = 0; i < columns; ++i) out[i] = x[i * grid.stride];
    }
  }
}

void subsample_grad(const float* values, Index values_pitch, Grid grid, Index pitch, float* x) {
  const Index rows = grid.out_height(), columns = grid.out_width();
  for (Index h = 0; h < rows; ++h, x += grid.stride * pitch, values += values_pitch) {
    if (grid.stride == 2) {
      for_vector_pairs(grid.width, [&](Index i, auto lanes, auto pair) LIT_SHIFT_LAMBDA {
        pair.add_evens(x + 2 * i, lanes.load(values + i));
      });
    } else {
      for (Index i = 0; i < columns; ++i) x[i * grid.stride] += values[i];
    }
  }
}

// For the outputs from `first` on, how many of a window's nine lie outside a plane that has `rows` of its rows.
LIT_SHIFT_INLINE IntVec taps_outside(Index first, Index width, Index rows) {
  IntVec column;
  for (int i = 0; i < kLanes; ++i) column[i] = i;
  column += int(first);
  return 9 - int(rows) * (3 + (column == 0) + (column >= int(width / 2)));  // true is -1
}

// Output rows [first, last). Output i sums columns 2i - 1, 2i and 2i + 1 of three rows. Words of bytes may
// have a word of `padding` in place of the zeros.
template <class Word>
LIT_SHIFT_INLINE void pool_rows(const float* x, const float* padding, Grid grid, Index first, Index last, float* out) {
  constexpr int kChannels = Word::kChannels;
  using Sum = decltype(Word::channel(Vec{}, 0));
  const Index width = grid.width, columns = (width + 1) / 2;
  for (Index h = first; h < last; ++h) {
    const Index top = std::max<Index>(2 * h - 1, 0), end = std::min(2 * h + 2, grid.height);
    Sum earlier[kChannels] = {};
    for_vector_pairs(width, [&](Index i, auto lanes, auto pair) LIT_SHIFT_LAMBDA {
      Sum means[kChannels];
      LIT_SHIFT_UNROLL for (int c = 0; c < kChannels; ++c) {
        Sum low = {}, high = {};
        for (Index row = top; row < end; ++row) {
          low += Word::channel(pair.low.load(x + row * width + 2 * i), c);
          high += Word::channel(pair.high.load(x + row * width + 2 * i + kLanes), c);
        }
        const Sum evens = alternate<false>(low, high), odds = alternate<true>(low, high);
        const Sum before = LIT_SHIFT_SHUFFLE(earlier[c], odds, LIT_SHIFT_SLIDE);
        Sum total = before + evens + odds;
        if constexpr (std::is_same_v<Sum, IntVec>) {
          if (padding) total += Word::channel(Vec(Word::splat(padding)), c) * taps_outside(i, width, end - top);
        }
        means[c] = ninth(total), earlier[c] = odds;
      }
      lanes.store(out + h * columns + i, Word::join(means[0], means[kChannels - 1]));
    });
  }
}

void pool(const float* x, Grid grid, float* out) {
  pool_rows<Float32Words>(x, nullptr, grid, 0, grid.out_height(), out);
}

// Even rows and columns belong to one window, odd ones to two.
void pool_grad(const float* dy, Grid grid, float* dx) {
  const Index rows = grid.out_height(), columns = grid.out_width();
  for (Index h = 0; h < grid.height; ++h, dx += grid.width) {
    const float* window = dy + h / 2 * columns;
    const bool two = h % 2 && h / 2 + 1 < rows;
    for_vector_pairs(grid.width, [&](Index i, auto lanes, auto pair) LIT_SHIFT_LAMBDA {
      const Masked rest(columns - i - 1);
      Vec here = lanes.load(window + i), next = rest.load(window + i + 1);
      if (two) {
        here += lanes.load(window + columns + i);
        next += rest.load(window + columns + i + 1);
      }
      pair.store(dx + 2 * i, here * (1.0f / 9), (here + next) * (1.0f / 9));
    });
  }
}
