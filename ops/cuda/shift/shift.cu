// The shift on its own, and its transpose.
#include "shifted.cuh"
#include "sweep.cuh"
#include "unshifted.cuh"

namespace lit_shift::cuda {
namespace {

template <class T>
LIT_SHIFT_SWEEP shift_kernel(const Sweep<T> sweep, const Shifted<T> x, const Planes<T> out) {
  take_turn();
  const int c = sweep.channel();
  const Reach reach = x.reaches[c];
  for (const Place place : sweep) out.store(place, c, x.load(place, reach));
}

template <class T>
LIT_SHIFT_SWEEP unshift_kernel(const Sweep<T> sweep, const Unshifted<T> grad, const Planes<T> dx) {
  take_turn();
  const int c = sweep.channel();
  const Reach reach = grad.reaches[c];
  for (const Place place : sweep) dx.store(place, c, grad.load(place, reach).rounded());
}

}  // namespace

template <class T>
void shift(Index batch, Index channels, Index pixels, const Shift& shift, const T* x, T* out) {
  const Sweep<T> sweep(batch, channels, pixels);
  launch<kEarly>(shift_kernel<T>, sweep.blocks(), 0, sweep, Shifted(x, channels, {1, pixels, 1}, shift),
         Planes(out, channels, pixels));
}

template <class T>
void unshift(Index batch, Index channels, const Grid& grid, const Shift& shift, const T* grad, T* dx) {
  const Sweep<T> sweep(batch, channels, grid.pixels());
  launch<kEarly>(unshift_kernel<T>, sweep.blocks(), 0, sweep, Unshifted(grad, channels, grid, shift),
         Planes(dx, channels, grid.pixels()));
}

template <class T>
void shift_grad(Index batch, Index channels, Index pixels, const Shift& shift, const T* grad, T* dx) {
  unshift(batch, channels, {1, pixels, 1}, shift, grad, dx);
}

#define INSTANTIATE(T)                                                          \
  template void shift(Index, Index, Index, const Shift&, const T*, T*);         \
  template void unshift(Index, Index, const Grid&, const Shift&, const T*, T*); \
  template void shift_grad(Index, Index, Index, const Shift&, const T*, T*);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)

}  // namespace lit_shift::cuda
