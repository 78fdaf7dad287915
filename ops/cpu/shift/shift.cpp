// The shifts on their own, on NCHW maps of P pixels to a plane:
//   out[n, c*P + p] = x[n, (c*P + p + offsets[c]) mod C*P].
//
// Planes with one offset are one copy, or two where they cross the sample's end, so the forward pass shares out
// planes. Some elements are read twice and some never, so the gradient accumulates, and one thread owns
// each sample.
#include "kernels.h"
#include "rows.h"

namespace lit_shift::cpu {

void shift(Index batch, Index channels, Index pixels, const ShiftOffsets& shift, const float* x,
           float* out) {
  parallel(batch * channels, [&](Index, Index begin, Index end) {
    for (Index plane = begin, run; plane < end; plane += run) {
      const Index c = plane % channels, most = std::min(channels - c, end - plane);
      for (run = 1; run < most && shift.offsets[c + run] == shift.offsets[c];) ++run;
      ShiftedPlane(c, shift.offsets[c], channels, pixels, run).read(x + (plane - c) * pixels, out + plane * pixels);
    }
  });
}

void shift_grad(Index batch, Index channels, Index pixels, const ShiftOffsets& shift, const float* grad,
                float* dx) {
  parallel(batch, [&](Index, Index begin, Index end) {
    for (Index n = begin; n < end; ++n) {
      float* sample = dx + n * channels * pixels;
      std::fill_n(sample, channels * pixels, 0.0f);
      for (Index c = 0; c < channels; ++c)
        ShiftedPlane(c, shift.offsets[c], channels, pixels).add(grad + (n * channels + c) * pixels, sample);
    }
  });
}

}  // namespace lit_shift::cpu
