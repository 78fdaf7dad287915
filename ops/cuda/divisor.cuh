// Division by a number that the host knows.
#pragma once

#include "launch.cuh"

namespace lit_shift::cuda {

// Divides numbers below 2^31 by a multiplication.
struct FastDivisor {
  unsigned value = 1, multiplier = 1, shift = 0;

  FastDivisor() = default;
  explicit FastDivisor(Index divisor) : value(divisor) {
    while (Index{1} << shift < divisor) ++shift;
    multiplier = (((Index{1} << shift) - divisor) << 32) / divisor + 1;
  }

  LIT_SHIFT_DEVICE unsigned divide(unsigned n) const { return (__umulhi(n, multiplier) + n) >> shift; }
};

}  // namespace lit_shift::cuda
