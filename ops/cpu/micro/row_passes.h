// Batch-norm's and ReLU's element-wise passes and sums; `MicroKernels` has each one's formula.
//
// Each goes once along a row of consecutive floats, and is bound by memory, so there is no tiling. Sums
// move to float64 after each kFloat32Span floats.

// Sums term(i, lanes) over [0, n); four chains hide the adder's latency.
template <class Term>
LIT_SHIFT_INLINE double reduce(Index n, Term term) {
  double total = 0;
  for (Index begin = 0; begin < n; begin += kFloat32Span) {
    const Index end = std::min(begin + kFloat32Span, n);
    Vec acc[4] = {};
    Index i = begin;
    for (; i + 4 * kLanes <= end; i += 4 * kLanes) {
      LIT_SHIFT_UNROLL for (int v = 0; v < 4; ++v) acc[v] += term(i + v * kLanes, Unmasked());
    }
    for_vectors(i, end, [&](Index j, auto lanes) LIT_SHIFT_LAMBDA {
      acc[0] += lanes.zero_rest(term(j, lanes));
    });
    total += sum_lanes((acc[0] + acc[1]) + (acc[2] + acc[3]));
  }
  return total;
}

// Four rows at a time, which share their sum across lanes.
void sum_rows(const float* const* table, Index samples, Index rows, Index pixels, double* out) {
  for (Index r = 0; r < rows; r += 4) {
    const Index count = std::min<Index>(4, rows - r);
    for (Index begin = 0; begin < pixels; begin += kFloat32Span) {
      Vec acc[4] = {};
      for (Index s = 0; s < samples; ++s) {
        const float* row[4];
        for (Index i = 0; i < 4; ++i) row[i] = table[s * rows + r + std::min(i, count - 1)];
        for_vectors(begin, std::min(begin + kFloat32Span, pixels), [&](Index p, auto lanes) LIT_SHIFT_LAMBDA {
          LIT_SHIFT_UNROLL for (int i = 0; i < 4; ++i) acc[i] += lanes.load(row[i] + p);
        });
      }
      const Vec4 sums = sum_four(acc[0], acc[1], acc[2], acc[3]);
      for (Index i = 0; i < count; ++i) out[r + i] += sums[i];
    }
  }
}

double squared_deviations(const float* x, Index n, float mean) {
  return reduce(n, [&](Index i, auto lanes) LIT_SHIFT_LAMBDA {
    const Vec d = lanes.load(x + i) - mean;
    return d * d;
  });
}

void subtract_mean(const float* x, Index n, float mean, float* out) {
  for_vectors(0, n, [&](Index i, auto lanes) LIT_SHIFT_LAMBDA {
    lanes.store(out + i, lanes.load(x + i) - mean);
  });
}

void bn_add(const float* z, Index n, float scale, float shift, const float* residual, bool relu, float* out) {
  const Vec floor = floor_of(relu);
  for_vectors(0, n, [&](Index i, auto lanes) LIT_SHIFT_LAMBDA {
    Vec y = lanes.load(z + i) * scale + shift;
    if (residual) y += lanes.load(residual + i);
    lanes.store(out + i, at_least(floor, y));
  });
}

void relu_grad(const float* grad, const float* out, Index n, float* dy) {
  if (!out && dy == grad) return;
  for_vectors(0, n, [&](Index i, auto lanes) LIT_SHIFT_LAMBDA {
    lanes.store(dy + i, out ? relu_backward(lanes.load(grad + i), lanes.load(out + i)) : lanes.load(grad + i));
  });
}

void bn_grad_sums(const float* grad, const float* out, const float* z, Index n, float mean, float* dy,
                  double* sums) {
  Vec plain = {};
  sums[1] = reduce(n, [&](Index i, auto lanes) LIT_SHIFT_LAMBDA {
    const Vec v = out ? relu_backward(lanes.load(grad + i), lanes.load(out + i)) : lanes.load(grad + i);
    const Vec centred = lanes.load(z + i) - mean;
    if (out || dy != grad) lanes.store(dy + i, v);
    plain += v;
    return v * centred;
  });
  sums[0] = sum_lanes(plain);
}

void bn_grad(const float* dy, const float* z, Index n, BnGradCoefficients g, float* dz) {
  for_vectors(0, n, [&](Index i, auto lanes) LIT_SHIFT_LAMBDA {
    const Vec centred = lanes.load(z + i) - g.mean;
    lanes.store(dz + i, g.dy_scale * lanes.load(dy + i) + (g.z_scale * centred + g.offset));
  });
}
