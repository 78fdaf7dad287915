// A block picks the highest of many distinct 64-bit keys, by radix selection.
#pragma once

#include "../launch.cuh"
#include "kernels.h"

namespace lit_shift::cuda {

// The score above, and below it the rank reversed. Zero is less than any class's key.
using Key = unsigned long long;

LIT_SHIFT_DEVICE Key key_of(std::int32_t score, unsigned rank) {
  return Key(unsigned(score) ^ 0x80000000u) << 32 | ~rank;
}

// Scratch for a selection is kept below about this, by taking the batch in pieces.
constexpr Index kMostScratch = 256 << 20;

struct Counters {
  unsigned bins[kThreads], digit, above, taken;
};

// Calls take(slot, i) for the `wanted` highest of key(i), i < size, with the slots in any order.
// Nonzero keys must be distinct, and at least as many as wanted.
template <class KeyOf, class Take>
LIT_SHIFT_DEVICE void take_best(Index size, unsigned wanted, KeyOf key, Take take) {
  auto& counters = shared<Counters>();
  const unsigned slots = wanted;
  Key bound = 0;
  for (int shift = 56; shift >= 0 && wanted; shift -= 8) {
    counters.bins[threadIdx.x] = 0;
    __syncthreads();
    for (Index i = threadIdx.x; i < size; i += kThreads)
      if (const Key k = key(i); (k ^ bound) >> shift >> 8 == 0)
        atomicAdd(&counters.bins[k >> shift & 255], 1u);
    __syncthreads();
    const unsigned own = counters.bins[threadIdx.x];
    unsigned above = 0;
    for (int digit = threadIdx.x + 1; own && digit < 256; ++digit) above += counters.bins[digit];
    if (above < wanted && wanted <= above + own) {
      // Once a digit's keys are all wanted, the lower digits do not matter.
      counters.digit = threadIdx.x, counters.above = wanted == above + own ? wanted : above;
      counters.taken = 0;
    }
    __syncthreads();
    bound |= Key(counters.digit) << shift, wanted -= counters.above;
  }
  for (Index i = threadIdx.x; i < size; i += kThreads)
    if (key(i) >= bound)
      if (const unsigned slot = atomicAdd(&counters.taken, 1u); slot < slots) take(slot, i);
  __syncthreads();
}

}  // namespace lit_shift::cuda
