// Hashes rows into codes, and sorts classes into hash tables by their codes:
//   code[row][c] = sum over i of winner[row][c * sections_per_code + i] * radix^i
//
// Rows are row-major, and `CodeLayout` has the codes' layout. A task is 16 rows, one for each lane of
// `window_argmax`. The dirty rows are listed first, so that those lanes are full however few there are.
#include <cmath>
#include <numeric>

#include "../micro/micro.h"
#include "../runtime.h"
#include "kernels.h"

namespace lit_shift::cpu {

template <class Code>
void hash(const HashWindows& windows, const CodeLayout& layout, const float* rows, const float* centre,
          const bool* dirty, bool abstain, Code* codes, float* rms) {
  std::vector<Index> chosen;
  for (Index row = 0; row < layout.rows; ++row)
    if (!dirty || dirty[row]) chosen.push_back(row);
  const Index total = chosen.size();

  parallel(ceil_div(total, kHashRows), [&](Index, Index begin, Index end) {
    Workspace<float> columns((windows.width + 16) * kHashRows);
    Workspace<std::uint8_t> winners(windows.sections * kHashRows);
    for (Index first = begin * kHashRows; first < end * kHashRows; first += kHashRows) {
      // A short last group repeats its last row.
      const float* group[kHashRows];
      Index places[kHashRows];
      for (Index r = 0; r < kHashRows; ++r) {
        const Index row = chosen[std::min(first + r, total - 1)];
        group[r] = rows + row * windows.width, places[r] = layout.at(row, 0);
      }
      double squares[kHashRows];
      micro().wta.window_argmax(
          {windows, group, centre, abstain, columns.at(), winners.at(), rms ? squares : nullptr});
      for (Index r = 0; rms && r < std::min(kHashRows, total - first); ++r)
        rms[chosen[first + r]] = std::sqrt(squares[r] / windows.width);

      for (Index c = 0; c < layout.codes_per_row; ++c) {
        std::uint16_t joined[kHashRows] = {}, abstains[kHashRows] = {};
        const std::uint16_t radix = layout.radix;
        for (Index s = std::min((c + 1) * layout.sections_per_code, windows.sections);
             s-- > c * layout.sections_per_code;) {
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

template void hash(const HashWindows&, const CodeLayout&, const float*, const float*, const bool*, bool,
                   std::uint8_t*, float*);
template void hash(const HashWindows&, const CodeLayout&, const float*, const float*, const bool*, bool,
                   std::int16_t*, float*);

// A counting sort for each hash. Buckets have no cap, so no class is lost.
void fill_tables(const CodeLayout& layout, const std::int16_t* codes, const HashTables& tables) {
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
