// Rows of 32-bit words, measured in cache lines.
#pragma once

#include "../index.h"

namespace lit_shift::cpu {

constexpr Index kLineWords = 16;

constexpr Index lines_of(Index words) { return ceil_div(words, kLineWords); }

// The distance to leave between rows: an odd number of lines, so that a column of rows spreads over
// all sets of the cache.
constexpr Index pitch_of(Index pixels) { return (lines_of(pixels) | 1) * kLineWords; }

}  // namespace lit_shift::cpu
