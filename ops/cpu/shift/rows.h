// Tables of row pointers, which is how the micro-kernels see a few samples of a feature map.
#pragma once

#include <algorithm>
#include <vector>

#include "../lines.h"
#include "../micro/micro.h"
#include "../runtime.h"

namespace lit_shift::cpu {

template <class T>
class RowPointers {
 public:
  // Sets row r of sample s to address(s, r), and returns the table.
  template <class Address>
  T* const* fill(Index samples, Index rows, Address address) {
    rows_ = rows;
    pointers_.resize(samples * rows);
    for (Index s = 0; s < samples; ++s)
      for (Index r = 0; r < rows; ++r) pointers_[s * rows + r] = address(s, r);
    return pointers_.data();
  }

  T* const* operator[](Index sample) const { return pointers_.data() + sample * rows_; }

 private:
  Index rows_ = 0;
  std::vector<T*> pointers_;
};

using InputRows = RowPointers<const float>;
using OutputRows = RowPointers<float>;

// How many samples to handle at once: enough pixels to pay for weight_grad's sums across lanes,
// and few enough floats that several such buffers share the L2 cache.
inline Index chunk_samples(Index rows, Index pixels) {
  return std::clamp<Index>(std::min(1024 / pixels, 48 * 1024 / (rows * pixels)), 1, 32);
}

// Calls body(first sample, count) for chunks that cover [begin, end).
template <class Body>
void for_chunks(Index begin, Index end, Index chunk, Body body) {
  for (Index n = begin; n < end; n += chunk) body(n, std::min(chunk, end - n));
}

// Turns a series of [rows, columns] matrices into [columns, rows] ones.
inline void write_transposed(const std::vector<double>& matrices, Index rows, Index columns,
                             float* out) {
  for (std::size_t first = 0; first < matrices.size(); first += rows * columns)
    for (Index j = 0; j < columns; ++j)
      for (Index i = 0; i < rows; ++i) *out++ = matrices[first + i * columns + j];
}

// A shifted plane of one sample, or a run of them: `head` floats from `start`, and the rest from the sample's start.
struct ShiftedPlane {
  Index start, head, pixels;

  ShiftedPlane(Index channel, Index offset, Index channels, Index plane, Index run = 1) : pixels(run * plane) {
    const Index length = channels * plane;
    start = channel * plane + offset;
    if (start < 0 || start >= length) start = floor_mod(start, length);
    head = std::min(pixels, length - start);
  }

  bool wraps() const { return head < pixels; }

  void read(const float* sample, float* out) const {
    std::copy_n(sample + start, head, out);
    std::copy_n(sample, pixels - head, out + head);
  }

  void add(const float* values, float* sample) const {
    for (Index i = 0; i < head; ++i) sample[start + i] += values[i];
    for (Index i = head; i < pixels; ++i) sample[i - head] += values[i];
  }
};

}  // namespace lit_shift::cpu
