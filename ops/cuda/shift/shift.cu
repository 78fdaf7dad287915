// The shift on its own, and its transpose: a thread for each element.
#include "strays.cuh"

namespace lit_shift::cuda {
namespace {

// With kTransposed, `from` is the shifted map's gradient, and the last threads take the strays.
template <class T, bool kTransposed>
LIT_SHIFT_KERNEL shift_kernel(Index batch, int channels, int pixels, const Shift shift,
                              const T* from, T* to) {
  const int length = channels * pixels;
  const Columns elements{batch, length};
  const Index index = thread_index();
  if (index < elements.count()) {
    const auto [sample, own] = elements[index];
    const Reach reach = shift.reaches[own / pixels];
    const int p = own % pixels;
    const Index other = sample * length + locate(reach, p, channels, pixels).offset;
    if (!kTransposed) to[index] = from[other];
    else if (reach.begin <= p && p < reach.end) to[other] = from[index];
  } else if (kTransposed) {
    gather_strays(index - elements.count(), shift, batch, length, to, [&](Index n, int c, int p) {
      return widen(from[n * length + c * pixels + p]);
    });
  }
}

}  // namespace

template <class T>
void shift(Index batch, Index channels, Index pixels, const Shift& shift, const T* x, T* out) {
  launch(shift_kernel<T, false>, ceil_div(batch * channels * pixels, kThreads), 0, batch, channels,
         pixels, shift, x, out);
}

template <class T>
void shift_grad(Index batch, Index channels, Index pixels, const Shift& shift, const T* grad, T* dx) {
  const Index threads = batch * (channels * pixels + shift.stray_count);
  launch(shift_kernel<T, true>, ceil_div(threads, kThreads), 0, batch, channels, pixels, shift, grad,
         dx);
}

#define INSTANTIATE(T)                                                    \
  template void shift(Index, Index, Index, const Shift&, const T*, T*); \
  template void shift_grad(Index, Index, Index, const Shift&, const T*, T*);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)

}  // namespace lit_shift::cuda
