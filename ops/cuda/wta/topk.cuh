// Top-k: a block picks the highest of many distinct 64-bit keys, by radix selection.
#pragma once

#include "../launch.cuh"
#include "kernels.h"

namespace lit_shift::cuda {

// The score above, and below it the rank reversed. Zero is less than any class's key.
using Key = unsigned long long;
constexpr Key kNever = ~Key{};  // a threshold that no class reaches

LIT_SHIFT_DEVICE Key key_of(std::int32_t score, unsigned rank) {
  return Key(unsigned(score) ^ 0x80000000u) << 32 | ~rank;
}

LIT_SHIFT_DEVICE std::int32_t score_of(Key key) { return unsigned(key >> 32) ^ 0x80000000u; }

// The workspace of a selection is kept below about this, by taking the batch in pieces.
constexpr Index kMaxWorkspaceBytes = 256 << 20;

// The start of shared memory, for the functions below.
struct TopkMemory {
  static constexpr unsigned kSorted = 2048;
  unsigned bins[kThreads], warp_sums[kWarps], digit, above, taken, labels[kSorted];
};

// The sum of x over this thread and those before it. A barrier must come between two calls.
LIT_SHIFT_DEVICE unsigned inclusive_sum(unsigned x) {
  auto& warp_sums = shared<TopkMemory>().warp_sums;
  const unsigned lane = threadIdx.x % kWarp;
  LIT_SHIFT_UNROLL for (unsigned step = 1; step < kWarp; step *= 2) {
    const unsigned before = __shfl_sync(0xffffffff, x, (lane - step) % kWarp);
    x += lane >= step ? before : 0;
  }
  if (lane == kWarp - 1) warp_sums[threadIdx.x / kWarp] = x;
  __syncthreads();
  LIT_SHIFT_UNROLL for (unsigned warp = 0; warp < kWarps; ++warp) {
    x += warp < threadIdx.x / kWarp ? warp_sums[warp] : 0;
  }
  return x;
}

// A bound that just `wanted` of key(i), i < size, reach, for 0 < wanted <= size. It is zero if
// fewer keys than that are nonzero. It begins with a barrier, and leaves `taken` at zero.
template <class KeyOf>
LIT_SHIFT_DEVICE Key topk_threshold(Index size, unsigned wanted, KeyOf key) {
  auto& counters = shared<TopkMemory>();
  const unsigned digit = 255 - threadIdx.x;
  Key bound = 0;
  for (int shift = 56; shift >= 0 && wanted; shift -= 8) {
    counters.bins[digit] = 0;
    __syncthreads();
    _Pragma("unroll 4") for (Index i = threadIdx.x; i < size; i += kThreads) {
      if (const Key k = key(i); (k ^ bound) >> shift >> 8 == 0)
        atomicAdd(&counters.bins[k >> shift & 255], 1u);
    }
    __syncthreads();
    const unsigned own = counters.bins[digit], above = inclusive_sum(own) - own;
    if (above < wanted && wanted <= above + own) {
      // Once a digit's keys are all wanted, the lower digits do not matter.
      counters.digit = digit, counters.above = wanted == above + own ? wanted : above;
      counters.taken = 0;
    }
    __syncthreads();
    bound |= Key(counters.digit) << shift, wanted -= counters.above;
  }
  return bound;
}

// A bitonic sort by the block, between barriers. Every exchange puts the lower value first, so places
// past the end need no padding.
template <class T>
LIT_SHIFT_DEVICE void sort_ascending(T* values, unsigned size) {
  for (unsigned half = 1; half < size; half *= 2) {
    for (unsigned step = half; step; step /= 2) {
      __syncthreads();
      for (unsigned i = threadIdx.x; i < size; i += kThreads)
        if (const unsigned other = i ^ (step == half ? 2 * half - 1 : step); i < other && other < size) {
          const T a = values[i], b = values[other];
          values[i] = min(a, b), values[other] = max(a, b);
        }
    }
  }
  __syncthreads();
}

// Writes label(i) for the `wanted` of i < size that are `chosen`, in ascending order. `taken` must be zero.
template <class Chosen, class Label>
LIT_SHIFT_DEVICE void write_ascending(Index size, unsigned wanted, Chosen chosen, Label label, Index* out) {
  auto& counters = shared<TopkMemory>();
  const bool fits = wanted <= TopkMemory::kSorted;
  for (Index i = threadIdx.x; i < size; i += kThreads)
    if (chosen(i))
      if (const unsigned slot = atomicAdd(&counters.taken, 1u); slot < wanted) {
        if (fits) counters.labels[slot] = label(i);
        else out[slot] = label(i);
      }
  if (!fits) return sort_ascending(out, wanted);
  sort_ascending(counters.labels, wanted);
  for (unsigned i = threadIdx.x; i < wanted; i += kThreads) out[i] = counters.labels[i];
}

}  // namespace lit_shift::cuda
