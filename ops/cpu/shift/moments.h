// Sums of rows and of their pairwise products. A linear layer's output has mean W m and variance
// diag(W C W'), so these give batch-norm its statistics without computing that output.
//
// Each chunk is centred on its own mean before the float32 products, and the mean is put back in
// float64: a large mean does not cancel the variance's digits.
#pragma once

#include "rows.h"

namespace lit_shift::cpu {

class Moments {
 public:
  // Takes up to `chunk` samples of `rows` rows of up to `pixels` floats at a time.
  Moments(Index rows, Index pixels, Index chunk)
      : rows_(rows), pitch_(pitch_of(chunk * pixels)), centred_(rows * pitch_), means_(rows) {}

  Prefetch prefetch;  // fetched during the next `add`

  // Adds to sums[rows] and to the lower triangle of products[rows, rows].
  void add(const float* const* table, Index samples, Index pixels, double* sums, double* products);

 private:
  const Index rows_, pitch_;
  Scratch<float> centred_;
  std::vector<double> means_;
  Sources sources_;
};

struct MomentSums {
  Index count;
  std::vector<double> sums, products;  // [groups, rows] and the lower triangles of [groups, rows, rows]
};

// A feature map that is made piece by piece, just before each piece is read.
struct LazyMap {
  Index batch, channels, groups, pixels;
  const float* data;
  std::function<void(Index n, Index group)> make;
  std::function<void(Index n, Index group, Prefetch&)> request;  // the memory that `make` needs
};

// The moments of each group of its channels.
MomentSums map_moments(const LazyMap&);

}  // namespace lit_shift::cpu
