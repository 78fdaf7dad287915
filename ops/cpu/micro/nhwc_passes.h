// The element-wise passes of the channels-last blocks; `NhwcKernels` has each one's formula.
//
// Each goes through its rows in the order of memory. Values for each column, sums among them, stay in L1.

// Calls body(row, column, lanes) for each vector of a matrix.
template <class Body>
LIT_SHIFT_INLINE void for_matrix(Index rows, Index columns, Body body) {
  for (Index i = 0; i < rows; ++i)
    for_vectors(0, columns, [&](Index j, auto lanes) LIT_SHIFT_LAMBDA { body(i, j, lanes); });
}

template <class Lanes>
LIT_SHIFT_INLINE void add_to(Lanes lanes, float* at, Vec v) {
  lanes.store(at, lanes.load(at) + v);
}

LIT_SHIFT_INLINE void copy_row(const float* x, Index columns, float* out) {
  for_vectors(0, columns, [&](Index j, auto lanes) LIT_SHIFT_LAMBDA { lanes.store(out + j, lanes.load(x + j)); });
}

// In squares of 4, within strips that use whole cache lines of x.
void transpose(ConstRows x, Index rows, Index columns, MutableRows out) {
  typedef float Quad __attribute__((vector_size(16), aligned(4)));
  const Index whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (Index top = 0; top < whole_rows; top += 16) {
    for (Index j = 0; j < whole_columns; j += 4) {
      for (Index i = top; i < std::min(top + 16, whole_rows); i += 4) {
        const auto load = [&](int r) LIT_SHIFT_LAMBDA { return Vec4(*reinterpret_cast<const Quad*>(x[i + r] + j)); };
        const auto store = [&](int r, Vec4 v) LIT_SHIFT_LAMBDA { *reinterpret_cast<Quad*>(out[j + r] + i) = v; };
        const Vec4 a = load(0), b = load(1), c = load(2), d = load(3);
        const Vec4 ab_low{a[0], b[0], a[1], b[1]}, ab_high{a[2], b[2], a[3], b[3]};
        const Vec4 cd_low{c[0], d[0], c[1], d[1]}, cd_high{c[2], d[2], c[3], d[3]};
        store(0, Vec4{ab_low[0], ab_low[1], cd_low[0], cd_low[1]});
        store(1, Vec4{ab_low[2], ab_low[3], cd_low[2], cd_low[3]});
        store(2, Vec4{ab_high[0], ab_high[1], cd_high[0], cd_high[1]});
        store(3, Vec4{ab_high[2], ab_high[3], cd_high[2], cd_high[3]});
      }
    }
  }
  for (Index i = 0; i < rows; ++i)
    for (Index j = i < whole_rows ? whole_columns : 0; j < columns; ++j) out[j][i] = x[i][j];
}

void pack(const float* weight, bool transposed, Index depth, Index columns, float* packed) {
  for_panels(columns, [&](Index j, auto vectors, auto) LIT_SHIFT_LAMBDA {
    const MutableRows panel{packed + j * depth, vectors * kLanes};
    const Index count = std::min(panel.pitch, columns - j);
    if (count < panel.pitch) std::fill_n(panel.data, depth * panel.pitch, 0.0f);
    if (transposed) return transpose({weight + j * depth, depth}, count, depth, panel);
    for (Index k = 0; k < depth; ++k) copy_row(weight + k * columns + j, count, panel[k]);
  });
}

void gather_rows(ConstRows x, const Index* picks, Index rows, Index columns, MutableRows out) {
  for (Index i = 0; i < rows; ++i) copy_row(x[picks[i]], columns, out[i]);
}

void column_sums(ConstRows x, Index rows, Index columns, float* sums) {
  Index i = 0;
  for (; i + 4 <= rows; i += 4) {
    for_vectors(0, columns, [&](Index j, auto lanes) LIT_SHIFT_LAMBDA {
      const auto row = [&](int r) LIT_SHIFT_LAMBDA { return lanes.load(x[i + r] + j); };
      add_to(lanes, sums + j, (row(0) + row(1)) + (row(2) + row(3)));
    });
  }
  for_matrix(rows - i, columns, [&](Index r, Index j, auto lanes) LIT_SHIFT_LAMBDA {
    add_to(lanes, sums + j, lanes.load(x[i + r] + j));
  });
}

void column_moments(ConstRows x, Index rows, Index columns, const float* pivot, float* sums, float* squares) {
  for_matrix(rows, columns, [&](Index i, Index j, auto lanes) LIT_SHIFT_LAMBDA {
    const Vec centred = lanes.load(x[i] + j) - lanes.load(pivot + j);
    add_to(lanes, sums + j, centred);
    add_to(lanes, squares + j, centred * centred);
  });
}

void centre(ConstRows x, Index rows, Index columns, const float* pivot, MutableRows out, float* sums) {
  for_matrix(rows, columns, [&](Index i, Index j, auto lanes) LIT_SHIFT_LAMBDA {
    lanes.store(out[i] + j, lanes.load(x[i] + j) - lanes.load(pivot + j));
  });
  column_sums(out, rows, columns, sums);
}

void bn_add_columns(ConstRows z, Index rows, Index columns, const float* scale, const float* shift, float factor,
                    ConstRows residual, bool relu, MutableRows out) {
  const Vec floor = floor_of(relu);
  for_matrix(rows, columns, [&](Index i, Index j, auto lanes) LIT_SHIFT_LAMBDA {
    const Vec y = factor * (lanes.load(z[i] + j) * lanes.load(scale + j) + lanes.load(shift + j));
    lanes.store(out[i] + j, at_least(floor, residual.data ? y + lanes.load(residual[i] + j) : y));
  });
}

void copy_columns(ConstRows x, Index rows, Index columns, bool relu, MutableRows out) {
  const Vec floor = floor_of(relu);
  for_matrix(rows, columns, [&](Index i, Index j, auto lanes) LIT_SHIFT_LAMBDA {
    lanes.store(out[i] + j, at_least(floor, lanes.load(x[i] + j)));
  });
}

void relu_grad_columns(MutableRows dy, ConstRows out, Index rows, Index columns) {
  for (Index i = 0; i < rows; ++i) relu_grad(dy[i], out[i], columns, dy[i]);
}

void bn_grad_column_sums(MutableRows dy, ConstRows out, ConstRows z, Index rows, Index columns, const float* mean,
                         float factor, float* sums, float* products) {
  for_matrix(rows, columns, [&](Index i, Index j, auto lanes) LIT_SHIFT_LAMBDA {
    Vec v = lanes.load(dy[i] + j);
    if (out.data) lanes.store(dy[i] + j, v = relu_backward(v, lanes.load(out[i] + j)));
    v *= factor;
    add_to(lanes, sums + j, v);
    add_to(lanes, products + j, v * (lanes.load(z[i] + j) - lanes.load(mean + j)));
  });
}

void bn_grad_columns(ConstRows dy, ConstRows z, Index rows, Index columns, BnGradColumns g, float factor,
                     MutableRows dz) {
  for_matrix(rows, columns, [&](Index i, Index j, auto lanes) LIT_SHIFT_LAMBDA {
    const Vec centred = lanes.load(z[i] + j) - lanes.load(g.mean + j);
    const Vec rest = lanes.load(g.z_scale + j) * centred + lanes.load(g.offset + j);
    lanes.store(dz[i] + j, factor * lanes.load(g.dy_scale + j) * lanes.load(dy[i] + j) + rest);
  });
}

void pool_columns(ConstRows x, Grid grid, Index first, Index rows, Index columns, bool relu, MutableRows out) {
  const Vec floor = floor_of(relu);
  const Index width = grid.out_width();
  for (Index i = 0, h = first / width, w = first % width; i < rows; ++i, w = w + 1 < width ? w + 1 : (++h, 0)) {
    const Index top = std::max<Index>(2 * h - 1, 0), bottom = std::min(2 * h + 2, grid.height);
    const bool left = w > 0, right = 2 * w + 1 < grid.width;
    for_vectors(0, columns, [&](Index j, auto lanes) LIT_SHIFT_LAMBDA {
      Vec sum = {};
      for (Index line = top; line < bottom; ++line) {
        const float* centre = x[line * grid.width + 2 * w] + j;
        sum += lanes.load(centre) + (left ? lanes.load(centre - x.pitch) : Vec{}) +
               (right ? lanes.load(centre + x.pitch) : Vec{});
      }
      lanes.store(out[i] + j, at_least(floor, sum * (1.0f / 9)));
    });
  }
}

// Even lines and columns belong to one window, odd ones to two.
void pool_grad_line(ConstRows dy, Grid grid, Index h, Index columns, MutableRows dx) {
  const Index width = grid.out_width();
  const bool two = h % 2 && h / 2 + 1 < grid.out_height();
  for (Index w = 0; w < width; ++w) {
    for_vectors(0, columns, [&](Index j, auto lanes) LIT_SHIFT_LAMBDA {
      const auto windows = [&](Index at) LIT_SHIFT_LAMBDA {
        return lanes.load(dy[at] + j) + (two ? lanes.load(dy[at + width] + j) : Vec{});
      };
      const Vec here = windows(h / 2 * width + w);
      float* even = dx[h * grid.width + 2 * w] + j;
      lanes.store(even, here * (1.0f / 9));
      if (2 * w + 1 < grid.width)
        lanes.store(even + dx.pitch, (w + 1 < width ? here + windows(h / 2 * width + w + 1) : here) * (1.0f / 9));
    });
  }
}
