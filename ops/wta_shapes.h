// The sizes and layouts of the hashed head's ops, free of torch types and of any one device.
#pragma once

#include <bit>
#include <cmath>

#include "index.h"

// nvcc lets a kernel call what is constexpr. Other functions need this mark.
#if defined(__CUDACC__)
#define LIT_SHIFT_SHARED __host__ __device__
#else
#define LIT_SHIFT_SHARED
#endif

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
  float gain_scale, prior_scale;
  std::int32_t chance = 0;  // the sum of levels that random winners get, rounded down

  // A sample that is constant or not finite gets level 0 throughout. Scores that only rank are in
  // the sample's own levels. Those for sampling are `absolute`: in the units of the priors.
  static constexpr Quantiser fit(float least, float most, float mean, float deviation, bool absolute) {
    const float reach = least < 0 ? kReach * deviation : most;
    const float low = least > mean - reach ? least : mean - reach;
    const float high = most < mean + reach ? most : mean + reach;
    const float span = high - low > 1e-30f ? high - low : 0, scale = span ? kLevels / span : 0;
    return {low, scale, absolute ? span / kLevels : 1, absolute ? 1 : scale};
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
    return term(float(sum - chance) * gain * gain_scale) + term(prior * prior_scale);
  }
};

// For each class, a gain that stands for its row's norm, and a prior that stands for its bias.
struct Terms {
  const float *gain, *prior;
};

// Priority sampling fills `count` of a Choice's places; the others go to the best scores, as ever.
//
// A score counts kOctave to a doubling of the class's probability. Each of the remaining classes gets
// the key score + noise, where noise = -log2(u) * kOctave for a uniform u, and the highest keys are
// drawn. Given the next key, a class had a known probability of beating it. So that no probability
// is tiny, however wrong the score, noise above `lucky` beats all keys whose noise is not.
//
// The logarithm is the piecewise linear one of a float's bits, and `tail` is its exact inverse.
struct Sampling {
  static constexpr std::int32_t kOctave = 1 << 16, kLuckyScore = (1 << 29) + (1 << 24);
  static constexpr std::int32_t kNoiseOfZero = (127 + 31) * kOctave;
  Index count;           // 0 draws nothing, and leaves the rest unused
  std::int32_t lucky;    // from 0 to 31 octaves
  const Index* seed;     // one number, which a captured CUDA graph can advance
  float* probabilities;  // [batch, Choice::count]: of being active

  // An odd hash, for one word or a vector of them. The constants are MurmurHash3's.
  template <class Word>
  static constexpr Word odd_hash(Word x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return (x ^ x >> 16) | 1u;
  }

  constexpr std::uint32_t sample_hash(Index sample) const {
    return odd_hash(std::uint32_t(*seed + sample));
  }

  // `product` is sample_hash(sample) * odd_hash(class).
  static constexpr std::int32_t noise(std::uint32_t product) {
    return kNoiseOfZero - (std::bit_cast<std::int32_t>(float(std::int32_t(product >> 1))) >> 7);
  }

  constexpr std::int32_t key(std::int32_t score, std::int32_t noise) const {
    return (noise > lucky ? kLuckyScore : score) + noise;
  }

  // The probability that noise exceeds the gap.
  static constexpr float tail(std::int32_t gap) {
    gap = gap < 0 ? 0 : gap > 31 * kOctave ? 31 * kOctave : gap;
    return std::bit_cast<float>((127 * kOctave - gap) << 7);
  }

  // Of a drawn class. If every class is active, there is no next key, and this is 1.
  constexpr float probability(std::int32_t score, std::int32_t next_key) const {
    if (next_key >= kLuckyScore) return tail(next_key - kLuckyScore);
    return tail(next_key - score < lucky ? next_key - score : lucky);
  }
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

// AdamW for a row that was last updated some steps ago; functional/sparse_adamw.py explains it.
//   w = keep*w - coast * m/(sqrt(v)*old_correction + eps), the last term only where v != 0
//   m = fade1*m + (1 - beta1)*gradient;  v = fade2*v + (1 - beta2)*gradient^2
//   w -= rate * m/(sqrt(v)*correction + eps)
struct AdamRow {
  float keep, coast, old_correction, fade1, fade2, rate, correction, share1, share2, eps;
};

struct Adam {
  double rate, beta1, beta2, eps, decay;
  const float* step;  // one number, which counts this step too
  float* last_steps;  // [classes]: at which each row was last updated, or 0

  LIT_SHIFT_SHARED AdamRow row(float last) const {
    // 1 - base^exponent, without cancellation.
    const auto rest = [](double base, float exponent) {
      return -expm1f(exponent * log1pf(float(base - 1)));
    };
    const float now = *step, gap = fmaxf(now - last, 1), shrink = 1 - rate * decay;
    AdamRow r{shrink, 0, 0, float(beta1), float(beta2), float(rate) / rest(beta1, now),
              1 / sqrtf(rest(beta2, now)), float(1 - beta1), float(1 - beta2), float(eps)};
    if (gap == 1) return r;
    r.keep = shrink > 0 ? 1 - rest(1 - rate * decay, gap) : 0;
    r.fade1 = 1 - rest(beta1, gap), r.fade2 = 1 - rest(beta2, gap);
    r.coast = float(rate * beta1 / (1 - beta1)) * rest(beta1, gap - 1) / rest(beta1, last + 1);
    r.old_correction = sqrtf(float(beta2) / rest(beta2, last + 1));
    return r;
  }
};

}  // namespace lit_shift
