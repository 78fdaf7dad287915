// Sizes and offsets are 64-bit throughout.
#pragma once

#include <cstdint>

namespace lit_shift {

using Index = std::int64_t;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index floor_mod(Index a, Index b) { return (a % b + b) % b; }
constexpr Index floor_div(Index a, Index b) { return (a - floor_mod(a, b)) / b; }

// In the type of `size`, so that a GPU's 32-bit sizes stay 32-bit.
template <class T, class Step>
constexpr T round_up(T size, Step step) { return T(ceil_div(size, step)) * step; }

}  // namespace lit_shift
