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
struct HashWindows {
  Index width, sections, window;
  const std::int32_t* coordinates;  // [sections, window]
};

// A code joins several sections' winners as digits in base `radix`, the first one lowest.
//
// Codes lie as [blocks, codes_per_row, 16, 4], and row 64*b + 16*t + j is at [b, :, j, t]. So one load
// brings a code for each of 64 rows, and byte t of the 32-bit lanes is 16 consecutive rows.
struct CodeLayout {
  static constexpr Index kBlock = 64;
  Index rows, codes_per_row, sections_per_code, radix;

  constexpr Index blocks() const { return ceil_div(rows, kBlock); }
  constexpr Index at(Index row, Index code) const {
    return (row / kBlock * codes_per_row + code) * kBlock + row % 16 * 4 + row % kBlock / 16;
  }
};

// For each hash, the classes in bucket b are members[starts[b]] up to members[starts[b + 1]].
struct HashTables {
  Index hashes, buckets, classes;
  std::int32_t* starts;   // [hashes, buckets + 1]
  std::int32_t* members;  // [hashes, classes]
};

// Each sample takes its `num_active` best classes, listed in ascending order. Its forced classes
// beat all others; entries out of range force nothing. Among equal scores the lowest rank wins.
struct Selection {
  Index batch, classes, num_active, forced_count;
  const Index* forced;  // [batch, forced_count]
  Index tie_multiplier, tie_offset, tie_step;
  Index* active;  // [batch, num_active]

  constexpr Index rank(Index sample, Index label) const {
    return (label * tie_multiplier + tie_offset + sample % classes * tie_step) % classes;
  }
};

// Look-up scoring rounds a sample down to kLevels levels, so that two values add up within a byte.
// They span the sample's range. If it has negative values, they reach at most kMaxDeviations mean
// deviations from its mean: there, huge features are outliers, while behind a ReLU they are the signal.
constexpr int kLevels = 128;
constexpr float kMaxDeviations = 32;
constexpr float kMaxTerm = 1 << 28;
constexpr std::int32_t kForcedScore = 1 << 30;

struct Quantizer {
  float low, scale;
  float gain_scale, prior_scale;
  std::int32_t expected_sum = 0;  // the sum of levels that random winners get, rounded down

  // A sample that is constant or not finite gets level 0 throughout. Scores that only rank are in
  // the sample's own levels. Those for sampling are `absolute`: in the units of the priors.
  static constexpr Quantizer fit(float min, float max, float mean, float deviation, bool absolute) {
    const float radius = min < 0 ? kMaxDeviations * deviation : max;
    const float low = min > mean - radius ? min : mean - radius;
    const float high = max < mean + radius ? max : mean + radius;
    const float span = high - low > 1e-30f ? high - low : 0, scale = span ? kLevels / span : 0;
    return {low, scale, absolute ? span / kLevels : 1, absolute ? 1 : scale};
  }

  constexpr int level(float x) const {
    const float y = (x - low) * scale;
    return int(y > 0 ? (y < kLevels - 1 ? y : kLevels - 1) : 0);
  }

  static constexpr int term(float y) {
    return int(y > -kMaxTerm ? (y < kMaxTerm ? y : kMaxTerm) : -kMaxTerm);
  }

  // A class's score, from the sum of the levels at its winners.
  constexpr int score(int sum, float gain, float prior) const {
    return term(float(sum - expected_sum) * gain * gain_scale) + term(prior * prior_scale);
  }
};

// For each class, a gain that stands for its row's norm, and a prior that stands for its bias.
struct ScoreTerms {
  const float *gain, *prior;
};

// Priority sampling (Duffield, Lund and Thorup) fills `num_sampled` of a Selection's places. The others
// go to the best scores.
//
// Scores are log2 of a class's probability, in fixed point with kLog2Unit as 1. Each remaining class gets
// the key score + noise, where noise = -log2(u) * kLog2Unit for a uniform u, and the highest keys are
// drawn. Given the next key, a class had a known probability of beating it. So that no probability is
// tiny, however wrong the score, a class whose noise exceeds `noise_cap` gets kCappedScore as its score,
// which beats every other key.
//
// The logarithm is the piecewise linear one of a float's bits, and `tail_probability` is its exact inverse.
struct Sampling {
  static constexpr std::int32_t kLog2Unit = 1 << 16, kCappedScore = (1 << 29) + (1 << 24);
  static constexpr std::int32_t kNoiseOfZero = (127 + 31) * kLog2Unit;
  Index num_sampled;       // 0 draws nothing, and leaves the rest unused
  std::int32_t noise_cap;  // from 0 to 31 * kLog2Unit
  const Index* seed;       // one number, which a captured CUDA graph can advance
  float* probabilities;    // [batch, num_active]: each one's chance of being active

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
    return (noise > noise_cap ? kCappedScore : score) + noise;
  }

  // The probability that noise exceeds the gap.
  static constexpr float tail_probability(std::int32_t gap) {
    gap = gap < 0 ? 0 : gap > 31 * kLog2Unit ? 31 * kLog2Unit : gap;
    return std::bit_cast<float>((127 * kLog2Unit - gap) << 7);
  }

  // Of a drawn class. If every class is active, there is no next key, and this is 1.
  constexpr float probability(std::int32_t score, std::int32_t next_key) const {
    if (next_key >= kCappedScore) return tail_probability(next_key - kCappedScore);
    return tail_probability(next_key - score < noise_cap ? next_key - score : noise_cap);
  }
};

// The (sample, class) pairs of a [batch, width] input and a [classes, width] weight.
struct ActivePairs {
  Index batch, num_active, classes, width;
  const Index* active;              // [batch, num_active]
  const Index* by_class = nullptr;  // for a GPU: the pairs' numbers, stably sorted by class

  constexpr Index size() const { return batch * num_active; }
  constexpr bool in_range(Index label) const { return 0 <= label && label < classes; }
};

// What steps of SGD under a gradient of zero add to a weight w and its momentum m:
//   w += ww * w + wm * m;  m += mw * w + mm * m
// Leaving out the identity keeps a small weight decay from being rounded away.
struct SgdDrift {
  float ww, wm, mw, mm;

  LIT_SHIFT_SHARED SgdDrift then(SgdDrift b) const {
    return {ww + b.ww + (b.ww * ww + b.wm * mw), wm + b.wm + (b.ww * wm + b.wm * mm),
            mw + b.mw + (b.mw * ww + b.mm * mw), mm + b.mm + (b.mw * wm + b.mm * mm)};
  }
};

// As in torch.optim.SGD, with the momentum buffer m:
//   d = gradient + weight_decay * w;  m = momentum * m + d;  w -= lr * (nesterov ? d + momentum * m : m)
struct SgdOptions {
  float lr, momentum, weight_decay;
  bool nesterov;
  const float* step;  // one number, which counts this step too
  float* last_steps;  // [classes]: at which each row was last updated, or 0

  // Of the steps that a row has skipped.
  LIT_SHIFT_SHARED SgdDrift drift(Index label) const {
    const float ahead = nesterov ? momentum : 0;
    SgdDrift total{}, power{-lr * weight_decay * (1 + ahead), -lr * momentum * (nesterov ? momentum : 1), weight_decay,
                            momentum - 1};
    for (int left = int(*step - last_steps[label]) - 1; left > 0; left /= 2, power = power.then(power))
      if (left % 2) total = total.then(power);
    return total;
  }
};

// The factors of AdamW for a row that was last updated `gap` steps ago. The first line takes the steps
// that it skipped, all at once, as lit_shift/functional/sparse_adamw.py explains.
//   w = decay_factor * w - skipped_lr * m / (sqrt(v) * skipped_correction2 + eps), the last term where v != 0
//   m = beta1_power * m + (1 - beta1) * gradient;  v = beta2_power * v + (1 - beta2) * gradient^2
//   w -= step_size * m / (sqrt(v) * correction2 + eps)
struct AdamWRow {
  float decay_factor;                     // (1 - lr * weight_decay)^gap
  float skipped_lr, skipped_correction2;  // 0 if the gap is 1
  float beta1_power, beta2_power;         // beta^gap
  float step_size, correction2;           // lr / (1 - beta1^step), and 1 / sqrt(1 - beta2^step)
  float one_minus_beta1, one_minus_beta2, eps;
};

struct AdamWOptions {
  double lr, beta1, beta2, eps, weight_decay;
  const float* step;  // one number, which counts this step too
  float* last_steps;  // [classes]: at which each row was last updated, or 0

  LIT_SHIFT_SHARED AdamWRow row(float last) const {
    // 1 - base^exponent, without cancellation.
    const auto one_minus_power = [](double base, float exponent) {
      return -expm1f(exponent * log1pf(float(base - 1)));
    };
    const float now = *step, gap = fmaxf(now - last, 1), shrink = 1 - lr * weight_decay;
    AdamWRow r{shrink, 0, 0, float(beta1), float(beta2), float(lr) / one_minus_power(beta1, now),
               1 / sqrtf(one_minus_power(beta2, now)), float(1 - beta1), float(1 - beta2), float(eps)};
    if (gap == 1) return r;
    r.decay_factor = shrink > 0 ? 1 - one_minus_power(1 - lr * weight_decay, gap) : 0;
    r.beta1_power = 1 - one_minus_power(beta1, gap), r.beta2_power = 1 - one_minus_power(beta2, gap);
    r.skipped_lr = float(lr * beta1 / (1 - beta1)) * one_minus_power(beta1, gap - 1) / one_minus_power(beta1, last + 1);
    r.skipped_correction2 = sqrtf(float(beta2) / one_minus_power(beta2, last + 1));
    return r;
  }
};

}  // namespace lit_shift
