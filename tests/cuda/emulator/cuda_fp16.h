#pragma once

#include <cstdint>

struct __half {
  std::uint16_t bits;
};

float __half2float(__half);
__half __float2half(float);
inline __half __ushort_as_half(std::uint16_t bits) { return {bits}; }

struct __half2 {
  __half x, y;
};

inline __half2 __floats2half2_rn(float x, float y) { return {__float2half(x), __float2half(y)}; }
