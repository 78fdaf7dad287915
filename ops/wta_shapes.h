// The sizes and layouts of the hashed head's ops, free of torch types and of any one device.
#pragma once

#include "index.h"

namespace lit_shift {

// Section s looks at a row's `window` values at coordinates[s], and records which is largest.
struct Windows {
  Index width, sections, window;
  const std::int32_t* coordinates;  // [sections, window]
};

// A code joins `join` sections' winners as digits in base `radix`, the first one lowest.
//
// Codes lie as [blocks, per_row, 16, 4], and row 64*b + 16*t + j is at [b, :, j, t]. So one load
// brings a code for each of 64 rows, and byte t of the 32-bit lanes is 16 consecutive rows.
struct CodeLayout {
  static constexpr Index kBlock = 64;
  Index rows, per_row, join, radix;

  constexpr Index blocks() const { return ceil_div(rows, kBlock); }
  constexpr Index at(Index row, Index code) const {
    return (row / kBlock * per_row + code) * kBlock + row % 16 * 4 + row % kBlock / 16;
  }
};

// For each hash, the classes in bucket b are members[starts[b]] up to members[starts[b + 1]].
struct Tables {
  Index hashes, buckets, classes;
  std::int32_t* starts;   // [hashes, buckets + 1]
  std::int32_t* members;  // [hashes, classes]
};

// Each sample takes its `count` best classes, listed in rising order. Its forced classes beat all
// others; entries out of range force nothing. Among equal scores the lowest rank wins.
struct Choice {
  Index batch, classes, count, forced_count;
  const Index* forced;  // [batch, forced_count]
  Index multiplier, offset, turn;
  Index* active;  // [batch, count]

  constexpr Index rank(Index sample, Index label) const {
    return (label * multiplier + offset + sample % classes * turn) % classes;
  }
};

// Look-up scoring rounds a sample down to kLevels levels, so that two values add up within a byte.
// They span the sample's range. If it has negative values, they reach at most kReach mean deviations
// from its mean: there, huge features are outliers, while behind a ReLU they are the signal.
constexpr int kLevels = 128;
constexpr float kReach = 32;
constexpr float kLargestTerm = 1 << 28;
constexpr std::int32_t kForcedScore = 1 << 30;

struct Quantiser {
  float low, scale;
  std::int32_t chance = 0;  // the sum of levels that random winners get, rounded down

  // A sample that is constant or not finite gets level 0 throughout.
  static constexpr Quantiser fit(float least, float most, float mean, float deviation) {
    const float reach = least < 0 ? kReach * deviation : most;
    const float low = least > mean - reach ? least : mean - reach;
    const float high = most < mean + reach ? most : mean + reach;
    return {low, high - low > 1e-30f ? kLevels / (high - low) : 0};
  }

  constexpr int level(float x) const {
    const float y = (x - low) * scale;
    return int(y > 0 ? (y < kLevels - 1 ? y : kLevels - 1) : 0);
  }

  static constexpr int term(float y) {
    return int(y > -kLargestTerm ? (y < kLargestTerm ? y : kLargestTerm) : -kLargestTerm);
  }

  // A class's score, from the sum of the levels at its winners.
  constexpr int score(int sum, float gain, float prior) const {
    return term(float(sum - chance) * gain) + term(prior * scale);
  }
};

// For each class, a gain that stands for its row's norm, and a prior that stands for its bias.
struct Terms {
  const float *gain, *prior;
};

// The (sample, class) pairs of a [batch, width] input and a [classes, width] weight.
struct Pairs {
  Index batch, count, classes, width;
  const Index* active;              // [batch, count]
  const Index* by_class = nullptr;  // for a GPU: the pairs' numbers, stably sorted by class

  constexpr Index size() const { return batch * count; }
  constexpr bool in_range(Index label) const { return 0 <= label && label < classes; }
};

// d = gradient + decay*w;  m = momentum*m + d;  w -= rate * (nesterov ? d + momentum*m : m)
struct Descent {
  float rate, momentum, decay;
  bool nesterov;
};

}  // namespace lit_shift
