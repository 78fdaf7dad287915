// `plan_shift`: turns a shift's offsets into the tables that a GPU's kernels read, on the host.
// `ChannelPlan` and `Reader` in shift_shapes.h say what the tables mean.
#pragma once

#include "../../encoding.h"
#include "../../shift_shapes.h"

namespace lit_shift::cuda {

// Returns a ChannelPlan for each channel, and then two Readers for each, since a shifted channel
// reads the end of one plane and the start of the next.
inline Encoded plan_shift(std::vector<Index> offsets, Index pixels) {
  const Index channels = offsets.size(), length = channels * pixels;
  STD_TORCH_CHECK(0 < length && length <= INT32_MAX,
                  "on a GPU, a sample must have 1 to 2^31 - 1 elements, got ", length);
  const std::int32_t plane = pixels;
  std::vector<ChannelPlan> plans(channels);
  std::vector<std::vector<Reader>> readers(channels);
  for (std::int32_t c = 0; c < channels; ++c) {
    const Index start = floor_mod(c * pixels + offsets[c] % length, length);
    const std::int32_t channel = start / pixels, pixel = start % pixels;
    plans[c] = {.channel = channel, .pixel = pixel};
    readers[channel].push_back({.channel = c, .offset = -pixel, .begin = pixel, .end = plane});
    readers[(channel + 1) % channels].push_back({.channel = c, .offset = plane - pixel, .begin = 0, .end = pixel});
  }

  Encoded words;
  const auto append = [&](const auto& row) {
    for (const Index word : encode(row)) words.push_back(word);
  };
  for (std::int32_t c = 0, count = 0; c < channels; ++c) {
    plans[c].first_reader = count;
    plans[c].end_reader = count += readers[c].size();
    append(plans[c]);
  }
  for (const std::vector<Reader>& own : readers)
    for (const Reader& reader : own) append(reader);
  return words;
}

}  // namespace lit_shift::cuda
