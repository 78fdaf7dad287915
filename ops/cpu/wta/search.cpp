// A query's k highest logits, from an upper bound on each one; lit_shift/functional/bounded_topk.py has the formula.
//
// Layout. `RowCodes` has two bits for each coordinate of a row. Two coordinates are a section of micro/scan.h,
// whose look-up table holds the query's 16 possible products with them.
//
// Tiling. A tile of queries shares a pass over the codes, and stores its bounds. Each query then computes its
// classes exactly from the highest bound down, in rounds, until the k-th logit lies above all bounds that are
// left. Threads take whole tiles, or in a small batch share the classes of one.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <limits>
#include <numeric>

#include "../micro/micro.h"
#include "../runtime.h"
#include "kernels.h"

namespace lit_shift::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr Index kBlock = CodeLayout::kBlock;

double dot(const float* a, const float* b, Index n) {
  double sums[4] = {};
  Index i = 0;
  for (; i + 4 <= n; i += 4)
    for (int j = 0; j < 4; ++j) sums[j] += double(a[i + j]) * b[i + j];
  for (; i < n; ++i) sums[0] += double(a[i]) * b[i];
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// To the nearest, and ties to even.
float as_bfloat16(float x) {
  const auto bits = std::bit_cast<std::uint32_t>(x);
  return std::bit_cast<float>((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

// The bounds of up to kScanSamples queries.
class Tile {
 public:
  Tile(const Search& s, Index samples)
      : s_(s), width_(4 * s.rows.layout.codes_per_row), pitch_(s.rows.layout.blocks() * kBlock + 16),
        lut_bytes_(lut_offset(0, width_ / 2)), luts_(lut_bytes_), bounds_(samples * pitch_), query_(width_),
        turned_(width_), rows_(std::max(s.turn.size, s.turn.blocks)) {
    if (samples >= 4) std::memset(luts_.at(), 0, lut_bytes_);  // VNNI takes the samples in fours
  }

  void prepare(Index first, Index samples) {
    samples_ = samples;
    const double mean_squares = dot(s_.turned_mean, s_.turned_mean, width_);
    for (Index i = 0; i < samples; ++i) {
      const float* turned = turn(s_.x + (first + i) * s_.exact.width);
      const float along = mean_squares > 0 ? dot(turned, s_.turned_mean, width_) / mean_squares : 0;
      float largest = 0;
      for (Index j = 0; j < width_; ++j) query_[j] = turned[j] - along * s_.turned_mean[j];
      for (Index j = 0; j < width_; j += 2) largest = std::max(largest, std::abs(query_[j]) + std::abs(query_[j + 1]));
      float step = std::max(largest * kCodeValues[3] / kZeroLevel, std::numeric_limits<float>::min());
      const float norm = std::sqrt(dot(query_.data(), query_.data(), width_));
      if (!std::isfinite(norm + step)) std::fill(query_.begin(), query_.end(), 0), step = 1;  // its bounds are infinite
      micro().wta.query_luts(query_.data(), width_, 1 / step, i, samples, luts_.at());
      terms_[i] = {.step = step, .margin = s_.deviations * norm, .along = along};
    }
  }

  void scan(Index first_block, Index last_block) const {
    micro().wta.upper_bounds({s_.rows, s_.bias, samples_, first_block, last_block, luts_.at(), terms_, bounds_.at(), pitch_});
  }

  float* bounds(Index sample) const { return bounds_.at(sample * pitch_); }

 private:
  // out = factors @ matrix, which has `count` rows of a block's size.
  void multiply(const float* factors, const float* matrix, Index count, float* out) {
    for (Index i = 0; i < count; ++i) rows_[i] = matrix + i * s_.turn.size;
    micro().wta.weighted_sum({rows_.data(), factors, count, s_.turn.size}, out);
  }

  const float* turn(const float* x) {
    const auto [within, across, blocks, size] = s_.turn;
    for (Index first = 0; first < width_; first += size) {
      const Index present = std::clamp<Index>(s_.exact.width - first, 0, size);
      multiply(present ? x + first : x, within + first * size, present, &query_[first]);
    }
    for (Index block = 0; block < blocks; ++block) multiply(across + block * blocks, query_.data(), blocks, &turned_[block * size]);
    return turned_.data();
  }

  const Search& s_;
  const Index width_, pitch_, lut_bytes_;
  const Workspace<std::uint8_t> luts_;
  const Workspace<float> bounds_;
  std::vector<float> query_, turned_;
  std::vector<const float*> rows_;
  QueryTerms terms_[kScanSamples];
  Index samples_ = 0;
};

// Settles one query at a time.
class Refiner {
 public:
  explicit Refiner(const Search& s) : s_(s), maxima_(s.rows.layout.blocks()) {}

  void run(Index sample, float* bounds) {
    const Index k = s_.k;
    s_.computed[sample] = settle(sample, bounds);
    best_.resize(k, {-kInfinity, -1});
    std::sort(best_.begin(), best_.end(), is_better);
    for (Index i = 0; i < k; ++i) s_.values[sample * k + i] = best_[i].value, s_.classes[sample * k + i] = best_[i].index;
  }

 private:
  struct Found {
    float value;
    std::int32_t index;
  };
  // Among equals the first wins, as in argmax.
  static constexpr auto is_better = [](Found a, Found b) {
    return a.value > b.value || (a.value == b.value && a.index < b.index);
  };

  void rule_out(Index sample, float* bounds) const {
    const Index classes = s_.rows.layout.rows;
    std::fill(bounds + classes, bounds + maxima_.size() * kBlock, -kInfinity);
    if (const bool* permitted = s_.permitted.row(sample))
      for (Index n = 0; n < classes; ++n) bounds[n] = std::min(bounds[n], permitted[n] ? kInfinity : -kInfinity);
    const Index* excluded = s_.excluded.row(sample);
    for (Index i = 0; i < s_.excluded.columns; ++i)
      if (0 <= excluded[i] && excluded[i] < classes) bounds[excluded[i]] = -kInfinity;
  }

  // Lists the classes whose bounds reach `cut`, up to a few more than `most`.
  void list(const float* bounds, float cut, Index most) {
    listed_.clear();
    for (std::size_t block = 0; block < maxima_.size() && Index(listed_.size()) <= most; ++block) {
      if (maxima_[block] < cut) continue;
      for (auto bits = micro().wta.reaching(bounds + block * kBlock, cut); bits; bits &= bits - 1)
        listed_.push_back(block * kBlock + std::countr_zero(bits));
    }
  }

  // Computes the listed classes, and keeps the k best so far. False if one is NaN.
  bool compute(const float* x, float* bounds) {
    logits_.resize(listed_.size());
    micro().wta.scattered_dots(x, s_.exact, listed_.data(), listed_.size(), logits_.data());
    for (std::size_t i = 0; i < listed_.size(); ++i) {
      const float logit = logits_[i] + (s_.bias ? s_.bias[listed_[i]] : 0);
      if (std::isnan(logit)) return false;
      best_.push_back({s_.exact.is_bfloat16 ? as_bfloat16(logit) : logit, listed_[i]});
      bounds[listed_[i]] = -kInfinity;
    }
    if (Index(best_.size()) < s_.k) return true;
    std::nth_element(best_.begin(), best_.begin() + s_.k - 1, best_.end(), is_better);
    best_.resize(s_.k);
    return true;
  }

  // Keeps the listed classes that have the `count` highest bounds, in their order.
  void keep_highest(const float* bounds, Index count) {
    if (Index(listed_.size()) <= count) return;
    logits_.clear();
    for (const std::int32_t n : listed_) logits_.push_back(bounds[n]);
    std::nth_element(logits_.begin(), logits_.begin() + count - 1, logits_.end(), std::greater());
    std::erase_if(listed_, [&, cut = logits_[count - 1]](std::int32_t n) { return bounds[n] < cut; });
  }

  // The classes that it took to fill `best_`; or if it gave up, -1 less that number.
  Index settle(Index sample, float* bounds) {
    constexpr float kLowest = std::numeric_limits<float>::lowest();
    const Index blocks = maxima_.size(), first_round = 2 * s_.k + 6;
    const float* x = s_.x + sample * s_.exact.width;
    const double common = dot(x, s_.centre, s_.exact.width);
    best_.clear();
    rule_out(sample, bounds);
    micro().wta.block_maxima(bounds, blocks, maxima_.data());
    // So many blocks' maxima are as many classes, or where there are too few blocks all are listed.
    float cut = kLowest;
    if (first_round <= blocks) {
      logits_ = maxima_;
      std::nth_element(logits_.begin(), logits_.begin() + first_round - 1, logits_.end(), std::greater());
      cut = std::max(logits_[first_round - 1], kLowest);
    }
    list(bounds, cut, s_.rows.layout.rows);
    for (Index done = 0, round = first_round;; round *= 4) {
      const bool is_last = done && Index(listed_.size()) <= round;
      keep_highest(bounds, round);
      if (done + Index(listed_.size()) > s_.limit || !compute(x, bounds)) return -1 - done;
      done += listed_.size();
      if (is_last || Index(best_.size()) < s_.k) return done;
      // A class that is rounded up to the k-th logit, or within the sums' error of it, is computed too.
      const float kth = best_.back().value;
      if (kth == kInfinity) return -1 - done;
      list(bounds, std::max<double>(kth - std::abs(kth) * (s_.exact.is_bfloat16 ? 0x1p-8 : 0x1p-21) - common, kLowest), 2 * s_.limit);
      if (Index(listed_.size()) > 2 * s_.limit) return -1 - done;
    }
  }

  const Search& s_;
  std::vector<float> maxima_, logits_;
  std::vector<std::int32_t> listed_;
  std::vector<Found> best_;
};

}  // namespace

void bounded_topk(const Search& s) {
  const Index blocks = s.rows.layout.blocks(), workers = thread_count();
  if (s.batch < 4 * workers) {
    Tile tile(s, std::min(s.batch, kScanSamples));
    for (Index first = 0; first < s.batch; first += kScanSamples) {
      const Index samples = std::min(s.batch - first, kScanSamples);
      tile.prepare(first, samples);
      parallel(blocks, [&](Index, Index begin, Index end) { tile.scan(begin, end); });
      parallel_each(samples, [&](Index i) { Refiner(s).run(first + i, tile.bounds(i)); });
    }
    return;
  }
  const Index each = std::min(round_up(ceil_div(s.batch, workers), 4), kScanSamples);
  std::atomic<Index> next{0};
  parallel_each(worker_count(ceil_div(s.batch, each)), [&](Index) {
    Tile tile(s, each);
    Refiner refiner(s);
    for (Index first; (first = next.fetch_add(each)) < s.batch;) {
      const Index samples = std::min(s.batch - first, each);
      tile.prepare(first, samples);
      tile.scan(0, blocks);
      for (Index i = 0; i < samples; ++i) refiner.run(first + i, tile.bounds(i));
    }
  });
}

}  // namespace lit_shift::cpu
