// Turns a few samples' shortlists into their active classes; see `Selection` and `Sampling`.
//
// A list holds the best scores, for the certain places, and the `num_active + 1` best keys. Whichever
// classes turn out to be certain, those keys include all the drawn ones and the next. A list has
// room for every class, since all may tie, but only the pages that it fills are ever touched.
#pragma once

#include "../micro/micro.h"
#include "../runtime.h"

namespace lit_shift::cpu {

class Selector {
 public:
  Selector(const Selection& selection, const Sampling& sampling, Index capacity)
      : selection_(selection),
        sampling_(sampling),
        certain_(selection.num_active - sampling.num_sampled),
        best_keys_(sampling.num_sampled ? selection.num_active + 1 : 0),
        pitch_((selection.classes + 64) / 1024 * 1024 + 1024 + 208),  // staggers the lists in the cache
        workspace_((2 * capacity + 2) * pitch_),
        keys_(workspace_.at(2 * capacity * pitch_)),
        taken_(keys_ + pitch_) {}

  // Empties the lists, for the samples from `first` on.
  void start(Index first, Index samples) {
    first_ = first, samples_ = samples;
    for (Index i = 0; i < samples; ++i) {
      lists[i] = {workspace_.at(2 * i * pitch_),
                  workspace_.at((2 * i + 1) * pitch_),
                  0,
                  kNoScore,
                  kNoScore,
                  sampling_.num_sampled ? sampling_.sample_hash(first + i) : 0,
                  sampling_.noise_cap};
      limits_[i] = 4 * selection_.num_active + 64;
    }
  }

  void prune_full_lists() {
    for (Index i = 0; i < samples_; ++i)
      if (lists[i].size >= limits_[i]) prune(i);
  }

  void prune_all_lists() {
    for (Index i = 0; i < samples_; ++i) prune(i);
  }

  // Takes over the lists of higher classes.
  void extend(const Selector& other) {
    for (Index i = 0; i < samples_; ++i) {
      const Shortlist& more = other.lists[i];
      std::copy_n(more.classes, more.size, lists[i].classes + lists[i].size);
      std::copy_n(more.scores, more.size, lists[i].scores + lists[i].size);
      lists[i].size += more.size;
    }
  }

  // Writes the result for list i.
  void select(Index i) {
    const Index sample = first_ + i;
    prune(i);
    Shortlist& list = lists[i];
    for (Index f = 0; f < selection_.forced_count; ++f)
      force(list, selection_.forced[sample * selection_.forced_count + f]);
    const Index size = list.size;
    std::fill_n(taken_, size, kLeft);
    take_best(sample, list, list.scores, certain_, kCertain);
    std::int32_t next_key = kNoScore;
    if (sampling_.num_sampled) {
      micro().wta.sampling_keys(list, keys_);
      withdraw_taken_keys(size);
      take_best(sample, list, keys_, sampling_.num_sampled, kDrawn);
      withdraw_taken_keys(size);
      for (Index n = 0; n < size; ++n) next_key = std::max(next_key, +keys_[n]);
    }

    const Index count = selection_.num_active;
    Index* active = selection_.active + sample * count;
    for (Index n = 0, a = 0; a < count; ++n)
      active[a] = list.classes[n], list.scores[a] = list.scores[n], taken_[a] = taken_[n],
      a += taken_[n] != kLeft;
    if (!sampling_.num_sampled) return;
    const Sampling sampling = sampling_;
    float* probabilities = sampling.probabilities + sample * count;
    if (count == selection_.classes) return void(std::fill_n(probabilities, count, 1));
    for (Index a = 0; a < count; ++a) probabilities[a] = sampling.probability(list.scores[a], next_key);
    for (Index a = 0; a < count; ++a) {
      const float drawn = probabilities[a];
      probabilities[a] = taken_[a] == kCertain ? 1 : drawn;
    }
  }

  Shortlist lists[kScanSamples];

 private:
  static constexpr std::int32_t kLeft = 0, kCertain = 1, kDrawn = 2;

  // Ties can keep a list long. Its limit then grows, so that the work stays linear.
  void prune(Index i) {
    micro().wta.prune(lists[i], certain_, best_keys_, keys_);
    limits_[i] = std::max(limits_[i], 2 * lists[i].size);
  }

  // Written so that the compiler vectorises it; a branch here would be a coin toss.
  void withdraw_taken_keys(Index size) {
    for (Index n = 0; n < size; ++n) {
      const std::int32_t key = keys_[n];
      keys_[n] = taken_[n] ? kNoScore : key;
    }
  }

  void force(Shortlist& list, Index label) const {
    if (label < 0 || label >= selection_.classes) return;
    const Index place = std::lower_bound(list.classes, list.classes + list.size, label) - list.classes;
    if (place == list.size || list.classes[place] != label) {
      for (std::int32_t* array : {list.classes, list.scores})
        std::copy_backward(array + place, array + list.size, array + list.size + 1);
      ++list.size;
    }
    list.classes[place] = label, list.scores[place] = kForcedScore;
  }

  // Marks the `wanted` highest values. Of those that tie for the last places, the lowest ranks win.
  void take_best(Index sample, const Shortlist& list, std::int32_t* values, Index wanted,
                 std::int32_t mark) {
    const Index size = list.size;
    const std::int32_t bound = micro().wta.topk_threshold(values, size, wanted, 0);
    std::int32_t reaching = 0;
    for (Index n = 0; n < size; ++n)
      reaching += values[n] >= bound, taken_[n] |= values[n] >= bound ? mark : kLeft;
    if (reaching == wanted) return;
    ties_.clear();
    for (Index n = 0; n < size; ++n)
      if (values[n] == bound) ties_.push_back({selection_.rank(sample, list.classes[n]), n});
    const auto losers = ties_.end() - (reaching - wanted);
    std::nth_element(ties_.begin(), losers, ties_.end());
    for (auto tie = losers; tie != ties_.end(); ++tie) taken_[tie->second] = kLeft;
  }

  const Selection& selection_;
  const Sampling sampling_;
  const Index certain_, best_keys_, pitch_;
  Workspace<std::int32_t> workspace_;
  std::int32_t *const keys_, *const taken_;
  Index first_ = 0, samples_ = 0, limits_[kScanSamples];
  std::vector<std::pair<std::int32_t, std::int32_t>> ties_;
};

}  // namespace lit_shift::cpu
