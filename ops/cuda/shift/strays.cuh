// The transposed shift at the elements that are read twice or never; `Shift` explains the list.
#pragma once

#include "sources.cuh"

namespace lit_shift::cuda {

// Thread `index` takes one entry of one sample. The first entry of an element adds up
// gradient(sample, channel, pixel) over all of its entries, and stores the sum.
template <class T, class Gradient>
LIT_SHIFT_DEVICE void gather_strays(Index index, const Shift& shift, Index batch, int sample_length,
                                    T* dx, Gradient gradient) {
  if (index >= batch * shift.stray_count) return;
  const Index sample = index / shift.stray_count;
  Index i = index % shift.stray_count;
  const int element = shift.strays[i].element;
  if (i && shift.strays[i - 1].element == element) return;
  float sum = 0;
  for (; i < shift.stray_count && shift.strays[i].element == element; ++i)
    if (const Stray stray = shift.strays[i]; stray.channel >= 0)
      sum += gradient(sample, stray.channel, stray.pixel);
  dx[sample * sample_length + element] = narrow<T>(sum);
}

}  // namespace lit_shift::cuda
