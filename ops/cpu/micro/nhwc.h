// The micro-kernels of ../shift/nhwc/. They see matrices with a row for each pixel and a column for each
// channel, so channels run along the lanes.
#pragma once

#include "../../shift_shapes.h"

namespace lit_shift::cpu {

class Prefetch;

// Row r starts `pitch` floats after row r - 1.
template <class T>
struct Strided {
  T* data;
  Index pitch;

  T* operator[](Index row) const { return data + row * pitch; }
  Strided at(Index row, Index column = 0) const { return {data + row * pitch + column, pitch}; }
  operator Strided<const T>() const { return {data, pitch}; }
};

using ConstRows = Strided<const float>;
using MutableRows = Strided<float>;

enum class Epilogue {
  kStore,
  kAdd,       // c += v
  kRelu,      // c = relu(v)
  kReluGrad,  // c = v where relu_out is above zero, and zero elsewhere
};

// A 1x1 convolution:  v[i][j] = bias[j] + sum_k x[i][k] * weight[k][j].
// `bias` must be readable up to a whole number of vectors.
struct ConvArgs {
  ConstRows x;
  const float* weight;  // as `pack` makes it
  MutableRows c;
  Index rows, columns, depth;
  Epilogue epilogue = Epilogue::kStore;
  const float* bias = nullptr;
  ConstRows relu_out = {};
  const Index *x_picks = nullptr, *c_picks = nullptr;  // row i is the row picks[i] of that matrix
  Prefetch* prefetch = nullptr;
};

// A weight's gradient, or with a = b a covariance:  c[i][j] += sum_k a[k][i] * b[k][j].
// b's rows must be readable up to a whole number of vectors.
struct OuterProductArgs {
  ConstRows a, b;
  MutableRows c;
  Index rows, columns, depth;
  Prefetch* prefetch = nullptr;
  bool lower = false;  // a = b, and only j <= i is needed; entries above the diagonal hold anything
};

// `BnGradCoefficients`, with an array over the channels for each field.
struct BnGradColumns {
  const float *dy_scale, *z_scale, *mean, *offset;
};

// `sums` and `squares` have a float for each column, and are added to.
struct NhwcKernels {
  Index lanes;
  Index step_macs;  // multiply-adds in a step of a GEMM's inner loop, which paces a `Prefetch`

  void (*conv)(const ConvArgs&);
  void (*outer_products)(const OuterProductArgs&);
  // A dense weight, [depth, columns] or if `transposed` [columns, depth], in the order in which `conv` reads
  // it. That takes depth * round_up(columns, lanes) floats.
  void (*pack)(const float* weight, bool transposed, Index depth, Index columns, float* packed);
  // out[j][i] = x[i][j]
  void (*transpose)(ConstRows x, Index rows, Index columns, MutableRows out);
  // out[i] = x[picks[i]]
  void (*gather)(ConstRows x, const Index* picks, Index rows, Index columns, MutableRows out);

  // sums += x
  void (*column_sums)(ConstRows x, Index rows, Index columns, float* sums);
  // sums += x - pivot;  squares += (x - pivot)^2
  void (*column_moments)(ConstRows x, Index rows, Index columns, const float* pivot, float* sums,
                         float* squares);
  // out = x - pivot;  sums += out
  void (*centre)(ConstRows x, Index rows, Index columns, const float* pivot, MutableRows out, float* sums);

  // out = factor * (scale * z + shift) + residual, then the ReLU if wanted; the residual may be null
  void (*bn_add)(ConstRows z, Index rows, Index columns, const float* scale, const float* shift, float factor,
                 ConstRows residual, bool relu, MutableRows out);
  // out = x, likewise
  void (*copy)(ConstRows x, Index rows, Index columns, bool relu, MutableRows out);
  // dy is zeroed where out <= 0
  void (*relu_grad)(MutableRows dy, ConstRows out, Index rows, Index columns);
  // The same, unless out is null;  sums += factor * dy;  products += factor * dy * (z - mean)
  void (*bn_grad_sums)(MutableRows dy, ConstRows out, ConstRows z, Index rows, Index columns, const float* mean,
                       float factor, float* sums, float* products);
  // dz = factor * dy_scale * dy + z_scale * (z - mean) + offset
  void (*bn_grad)(ConstRows dy, ConstRows z, Index rows, Index columns, BnGradColumns, float factor, MutableRows dz);

  // Of one sample: output pixels [first, first + rows) of the 3x3 average at stride 2, padded with zeros
  void (*pool)(ConstRows x, Grid, Index first, Index rows, Index columns, bool relu, MutableRows out);
  // The average's transpose, for the pixels of input line h
  void (*pool_grad)(ConstRows dy, Grid, Index h, Index columns, MutableRows dx);
};

}  // namespace lit_shift::cpu
