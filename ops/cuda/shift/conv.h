// A grouped 1x1 convolution and its gradients, on a source that is `Planes` or `ShiftedPlanes`.
#pragma once

#include <vector>

#include "shifted.cuh"
#include "sums.cuh"

namespace lit_shift::cuda {

// Each group has a rows x depth matrix. If `transposed`, `values` holds it as depth x rows.
struct WeightView {
  const float* values;
  int groups, rows, depth;
  bool transposed = false;

  WeightView(const float* weight, Index count, Index out, Index in)
      : values(weight), groups(count), rows(out / count), depth(in / count) {}

  // For the input's gradient.
  WeightView transpose() const {
    WeightView other = *this;
    std::swap(other.rows, other.depth), other.transposed = !transposed;
    return other;
  }
};

// The same, rounded to T and padded with zeros to whole tiles.
template <class T>
struct PackedWeight {
  WeightView shape;
  Workspace<T> values;
};

// out = weight * source + bias + residual. The residual may be `out`.
template <class T>
struct Epilogue {
  Planes<T> out, residual;
  const float* bias = nullptr;
  bool collect_stats = false;
};

// gemm.cu
template <class T>
std::vector<PackedWeight<T>> pack_weights(const std::vector<WeightView>&);

// With `collect_stats`, returns each output channel's sum and sum of squares.
template <class T, class Source>
SumsWorkspace gemm(const PackedWeight<T>&, const Source&, Index batch, const Epilogue<T>&, bool tf32);

// weight_grad.cu. Gradients are made in parts; they are whole after `finish`.
class WeightGrads {
 public:
  explicit WeightGrads(bool tf32) : tf32_(tf32) {}

  // Within each group, dw[r][d] is the sum over the batch's pixels of rows[r] * depths[d], laid out
  // as the weight's values are.
  template <class T, class Source>
  void add(const WeightView&, const Source& rows, const Planes<T>& depths, Index batch, float* dw);
  void finish();

 private:
  struct Pending {
    Workspace<float> parts;
    Index count, size;
    float* dw;
  };
  bool tf32_;
  std::vector<Pending> pending_;
};

}  // namespace lit_shift::cuda
