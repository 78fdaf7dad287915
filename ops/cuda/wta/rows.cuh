// Reads and writes rows of any of the three types as floats, 16 bytes at a time where they allow it.
#pragma once

#include "../instructions.cuh"

namespace lit_shift::cuda {

// The values of T in 16 bytes.
template <class T>
constexpr int kVector = 16 / sizeof(T);

// Calls body(n), where n's value is kVector<T> if all rows of these matrices start at a multiple of
// 16 bytes, and otherwise 1.
template <class T, class Body>
void by_alignment(Index width, std::initializer_list<const void*> matrices, Body body) {
  const auto aligned = [](const void* data) { return reinterpret_cast<std::uintptr_t>(data) % 16 == 0; };
  if (width % kVector<T> == 0 && std::all_of(matrices.begin(), matrices.end(), aligned))
    body(std::integral_constant<int, kVector<T>>{});
  else
    body(std::integral_constant<int, 1>{});
}

template <int kCount, class T>
LIT_SHIFT_DEVICE void load(float* to, const T* from) {
  if constexpr (kCount == 1) {
    *to = to_float(*from);
  } else {
    LIT_SHIFT_UNROLL for (int first = 0; first < kCount; first += kVector<T>) {
      const auto data = *reinterpret_cast<const Words<16>*>(from + first);
      LIT_SHIFT_UNROLL for (int i = 0; i < kVector<T>; ++i) to[first + i] = value_at<T>(data.words, i);
    }
  }
}

template <int kCount, class T>
LIT_SHIFT_DEVICE void store(T* to, const float* from) {
  if constexpr (kCount == 1) {
    *to = from_float<T>(*from);
  } else {
    static_assert(kCount == kVector<T>);
    Words<16> data;
    LIT_SHIFT_UNROLL for (int i = 0; i < 4; ++i) data.words[i] = word_at<T>(from, i);
    *reinterpret_cast<Words<16>*>(to) = data;
  }
}

// A lane's share of a fragment of a row that its warp holds: kLoads runs of kCount values. `left` is
// the number of values from the fragment's start to the row's end. Beyond that, loads give zero.
template <int kCount>
struct RowFragment {
  static constexpr int kLoads = kCount == 1 ? 8 : 16 / kCount, kValues = kLoads * kCount;
  static constexpr int kColumns = kValues * kWarp;
  float values[kValues] = {};

  static LIT_SHIFT_DEVICE int column(int run) { return (run * kWarp + threadIdx.x % kWarp) * kCount; }
  static LIT_SHIFT_DEVICE int left(Index width, Index first) {
    return min(width - first, Index{kColumns});
  }

  template <class T>
  static LIT_SHIFT_DEVICE RowFragment of(const T* start, int left) {
    RowFragment made;
    LIT_SHIFT_UNROLL for (int run = 0; run < kLoads; ++run) {
      if (column(run) < left) load<kCount>(made.values + run * kCount, start + column(run));
    }
    return made;
  }

  template <class T>
  LIT_SHIFT_DEVICE void write(T* start, int left) const {
    LIT_SHIFT_UNROLL for (int run = 0; run < kLoads; ++run) {
      if (column(run) < left) store<kCount>(start + column(run), values + run * kCount);
    }
  }

  LIT_SHIFT_DEVICE void add(float factor, const RowFragment& other) {
    LIT_SHIFT_UNROLL for (int i = 0; i < kValues; ++i) values[i] += factor * other.values[i];
  }

  LIT_SHIFT_DEVICE float dot(const RowFragment& other) const {
    float sum = 0;
    LIT_SHIFT_UNROLL for (int i = 0; i < kValues; ++i) sum += values[i] * other.values[i];
    return sum;
  }
};

}  // namespace lit_shift::cuda
