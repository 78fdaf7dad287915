// Sizes and offsets are 64-bit throughout.
#pragma once

#include <cstdint>

namespace lit_shift {

using Index = std::int64_t;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
template <class T>
constexpr T round_up(T size, Index step) { return ceil_div(size, step) * step; }
constexpr Index floor_mod(Index a, Index b) { return (a % b + b) % b; }
constexpr Index floor_div(Index a, Index b) { return (a - floor_mod(a, b)) / b; }

}  // namespace lit_shift
