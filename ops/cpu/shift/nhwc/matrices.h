// The buffers that the channels-last blocks hand to their micro-kernels, and how rows are cut into chunks.
#pragma once

#include "../batch_norm.h"

namespace lit_shift::cpu::nhwc {

inline const NhwcKernels& kernels() { return micro().nhwc; }
inline const NhwcKernels& kernels(const BlockShape& shape) { return micro(shape).nhwc; }  // for the GEMMs

// Rows at a time: enough to repay a pass over the weights, and few enough that a panel of them stays in L1.
constexpr Index kChunkRows = 100;

// Zeroed rows that can be read in whole vectors, and that spread over the sets of the cache.
class Matrix {
 public:
  Matrix(Index rows, Index columns) : pitch_(pitch_for(columns)), data_(rows * pitch_) {
    std::fill_n(data_.at(), rows * pitch_, 0.0f);
  }

  MutableRows at(Index row = 0, Index column = 0) const { return {data_.at(row * pitch_ + column), pitch_}; }

 private:
  static Index pitch_for(Index columns) {
    const Index whole = round_up(columns, kernels().lanes);
    return whole % (2 * kLineWords) ? whole : whole + kLineWords;
  }

  const Index pitch_;
  Workspace<float> data_;
};

// Equal slots for the weights of `ConvArgs`, each at most [depth, columns].
class PackedWeights {
 public:
  PackedWeights(const BlockShape& shape, Index count, Index depth, Index columns)
      : kernels_(kernels(shape)), size_(depth * round_up(columns, kernels_.lanes)), data_(count * size_) {}

  // From a convolution's weight, [outputs, inputs]: for the convolution, or for its input's gradient.
  void set_forward(Index slot, const float* weight, Index outputs, Index inputs) {
    kernels_.pack(weight, true, inputs, outputs, data_.at(slot * size_));
  }
  void set_backward(Index slot, const float* weight, Index outputs, Index inputs) {
    kernels_.pack(weight, false, outputs, inputs, data_.at(slot * size_));
  }

  const float* operator[](Index slot) const { return data_.at(slot * size_); }

 private:
  const NhwcKernels& kernels_;
  const Index size_;
  Workspace<float> data_;
};

// Float32 sums over rows, which move to float64 totals before their error can grow.
class PartialSums {
 public:
  // For a matrix of GEMMs' results, each of which is already a chunk's sum.
  static constexpr Index kGemmRows = 64 * kChunkRows;

  PartialSums(Index size, double* totals, Index most_rows = 1)
      : sums_(size), totals_(totals), most_rows_(most_rows) {}
  ~PartialSums() { flush(); }

  float* at(Index offset = 0) { return sums_.data() + offset; }

  // So many more rows have been added.
  void count(Index rows) {
    if ((rows_ += rows) < most_rows_) return;
    flush();
    std::fill(sums_.begin(), sums_.end(), 0.0f);
  }

 private:
  void flush() {
    if (rows_ == 0) return;
    for (std::size_t i = 0; i < sums_.size(); ++i) totals_[i] += sums_[i];
    rows_ = 0;
  }

  std::vector<float> sums_;
  double* totals_;
  const Index most_rows_;
  Index rows_ = 0;
};

// Calls body(sample, first row, count) for each sample's part of rows [first, first + rows).
template <class Body>
void for_samples(Index first, Index rows, Index pixels, Body body) {
  for (const Index end = first + rows; first < end;) {
    const Index n = first / pixels, count = std::min(end, (n + 1) * pixels) - first;
    body(n, first, count);
    first += count;
  }
}

// Asks for the rows of a dense map from `first` on, but for none at or after `end`.
inline void prefetch_rows(Prefetch& prefetch, ConstRows map, Index first, Index rows, Index end) {
  if (first < end) prefetch.add(map[first], std::min(rows, end - first) * map.pitch);
}

// Views of a block's maps.
inline ConstRows input_of(const Block& block) { return {block.x, block.shape.in}; }
inline MutableRows branch_of(const Block& block) { return {block.z, block.shape.branch}; }
inline MutableRows output_of(const Block& block) { return {block.out, block.shape.shortcut + block.shape.branch}; }

// A channels-last copy of a chain's input, which from now on is the first block's x.
class TransposedInput {
 public:
  explicit TransposedInput(Block& block)
      : shape_(block.shape), nchw_(block.x), copy_(shape_.in_at(shape_.batch, 0)) {
    prefer_huge_pages(copy_.at(), shape_.in_at(shape_.batch, 0));
    block.x = copy_.at();
  }

  // Makes these rows of it.
  void compute(Index first, Index rows) const {
    const Index pixels = shape_.grid.pixels();
    for_samples(first, rows, pixels, [&](Index n, Index row, Index count) {
      kernels().transpose({nchw_ + shape_.in_at(n, 0) + row % pixels, pixels}, shape_.in, count,
                          {copy_.at(row * shape_.in), shape_.in});
    });
  }

 private:
  const BlockShape shape_;
  const float* nchw_;
  Workspace<float> copy_;
};

// Turns one sample from channels-last to NCHW, in place.
inline void to_nchw(float* sample, Index pixels, Index channels, const Workspace<float>& spare) {
  std::copy_n(sample, pixels * channels, spare.at());
  kernels().transpose({spare.at(), channels}, pixels, channels, {sample, pixels});
}

}  // namespace lit_shift::cpu::nhwc
