#pragma once

#include <cstdint>

struct __half {
  std::uint16_t bits;
};

float __half2float(__half);
__half __float2half(float);
