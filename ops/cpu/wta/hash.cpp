// Hashes rows into codes, 16 rows at a time, and sorts classes into hash tables by their codes.
#include <cmath>
#include <numeric>

#include "../micro/micro.h"
#include "../runtime.h"
#include "kernels.h"

namespace lit_shift::cpu {

template <class Code>
void hash(const Windows& windows, const CodeLayout& layout, const float* rows, const float* centre,
          const bool* dirty, bool abstain, Code* codes, float* spreads) {
  std::vector<Index> chosen;
  for (Index row = 0; row < layout.rows; ++row)
    if (!dirty || dirty[row]) chosen.push_back(row);
  const Index total = chosen.size();

  parallel(ceil_div(total, kHashRows), [&](Index, Index begin, Index end) {
    Scratch<float> columns((windows.width + 16) * kHashRows);
    Scratch<std::uint8_t> winners(windows.sections * kHashRows);
    for (Index first = begin * kHashRows; first < end * kHashRows; first += kHashRows) {
      // A short last group repeats its last row.
      const float* group[kHashRows];
      Index places[kHashRows];
      for (Index r = 0; r < kHashRows; ++r) {
        const Index row = chosen[std::min(first + r, total - 1)];
        group[r] = rows + row * windows.width, places[r] = layout.at(row, 0);
      }
      double squares[kHashRows];
      micro().wta.winners(
          {windows, group, centre, abstain, columns.at(), winners.at(), spreads ? squares : nullptr});
      for (Index r = 0; spreads && r < std::min(kHashRows, total - first); ++r)
        spreads[chosen[first + r]] = std::sqrt(squares[r] / windows.width);

      for (Index c = 0; c < layout.per_row; ++c) {
        std::uint16_t joined[kHashRows] = {}, abstains[kHashRows] = {};
        const std::uint16_t radix = layout.radix;
        for (Index s = std::min((c + 1) * layout.join, windows.sections); s-- > c * layout.join;) {
          const std::uint8_t* digits = winners.at(s * kHashRows);
          for (Index r = 0; r < kHashRows; ++r) {
            joined[r] = joined[r] * radix + digits[r];
            abstains[r] |= digits[r] == kNoWinner ? 0xffff : 0;
          }
        }
        for (Index r = 0; r < kHashRows; ++r)
          codes[places[r] + c * CodeLayout::kBlock] = Code(joined[r] | abstains[r]);
      }
    }
  });
}

template void hash(const Windows&, const CodeLayout&, const float*, const float*, const bool*, bool,
                   std::uint8_t*, float*);
template void hash(const Windows&, const CodeLayout&, const float*, const float*, const bool*, bool,
                   std::int16_t*, float*);

// A counting sort for each hash. Buckets have no cap, so no class is lost.
void fill_tables(const CodeLayout& layout, const std::int16_t* codes, const Tables& tables) {
  parallel(tables.hashes, [&](Index, Index begin, Index end) {
    std::vector<std::uint16_t> bucket(tables.classes);
    for (Index h = begin; h < end; ++h) {
      std::int32_t* starts = tables.starts + h * (tables.buckets + 1);
      std::fill_n(starts, tables.buckets + 1, 0);
      for (Index n = 0; n < tables.classes; ++n)
        ++starts[bucket[n] = std::clamp<Index>(codes[layout.at(n, h)], 0, tables.buckets - 1)];
      std::partial_sum(starts, starts + tables.buckets + 1, starts);
      for (Index n = tables.classes; n-- > 0;)
        tables.members[h * tables.classes + --starts[bucket[n]]] = n;
    }
  });
}

}  // namespace lit_shift::cpu
