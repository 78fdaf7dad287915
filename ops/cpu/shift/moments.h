// The first two moments of a group's input channels, over the batch's pixels:
//   sums[i] = sum of x[i];  products[i][j] = sum of x[i] * x[j], for j <= i.
// A linear layer's output has mean W m and variance diag(W C W'), so these give batch-norm its statistics
// without computing that output.
//
// Samples come in chunks that fit L2. Each chunk is copied, centred on its own mean, before the float32
// products, and the mean is put back in float64: a large mean does not cancel the variance's digits.
#pragma once

#include "rows.h"

namespace lit_shift::cpu {

class MomentAccumulator {
 public:
  // Takes up to `chunk` samples of `rows` rows of up to `pixels` floats at a time.
  MomentAccumulator(Index rows, Index pixels, Index chunk)
      : rows_(rows), pitch_(pitch_of(chunk * pixels)), centred_(rows * pitch_), means_(rows) {}

  Prefetch prefetch;  // fetched during the next `add`

  // Adds to sums[rows] and to the lower triangle of products[rows, rows].
  void add(const float* const* table, Index samples, Index pixels, double* sums, double* products);

 private:
  const Index rows_, pitch_;
  Workspace<float> centred_;
  std::vector<double> means_;
  InputRows sources_;
};

struct MomentSums {
  Index count;
  std::vector<double> sums, products;  // [groups, rows] and the lower triangles of [groups, rows, rows]
};

// A feature map that is computed piece by piece, just before each piece is read.
struct LazyMap {
  Index batch, channels, groups, pixels;
  const float* data;
  std::function<void(Index n, Index group)> compute;
  std::function<void(Index n, Index group, Prefetch&)> prefetch_inputs;  // the memory that `compute` needs
};

// The moments of each group of its channels.
MomentSums map_moments(const LazyMap&);

}  // namespace lit_shift::cpu
