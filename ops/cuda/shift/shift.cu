// The shift on its own, and its transpose, on NCHW maps of P pixels to a plane:
//   out[n, c*P + p] = x[n, (c*P + p + offsets[c]) mod C*P].
//
// Both gather, so that each thread stores whole aligned chunks and needs no atomics. shifted.cuh and
// shift_transpose.cuh have the loads, and elementwise.cuh the tiling.
#include "shifted.cuh"
#include "elementwise.cuh"
#include "shift_transpose.cuh"

namespace lit_shift::cuda {
namespace {

template <class T>
LIT_SHIFT_ELEMENTWISE shift_kernel(const ElementwiseLoop<T> loop, const ShiftedPlanes<T> x, const Planes<T> out) {
  wait_then_start_next();
  const int c = loop.channel();
  const ChannelPlan plan = x.plans[c];
  for (const ChunkPosition pos : loop) out.store(pos, c, x.load(pos, plan));
}

template <class T>
LIT_SHIFT_ELEMENTWISE shift_transpose_kernel(const ElementwiseLoop<T> loop, const ShiftTranspose<T> grad,
                                             const Planes<T> dx) {
  wait_then_start_next();
  const int c = loop.channel();
  const ChannelPlan plan = grad.plans[c];
  for (const ChunkPosition pos : loop) dx.store(pos, c, grad.load(pos, plan).rounded());
}

}  // namespace

template <class T>
void shift(Index batch, Index channels, Index pixels, const ShiftOffsets& shift, const T* x, T* out) {
  const ElementwiseLoop<T> loop(batch, channels, pixels);
  launch<kEarly>(shift_kernel<T>, loop.blocks(), 0, loop, ShiftedPlanes(x, channels, {1, pixels, 1}, shift),
                 Planes(out, channels, pixels));
}

template <class T>
void shift_transpose(Index batch, Index channels, const Grid& grid, const ShiftOffsets& shift, const T* grad, T* dx) {
  const ElementwiseLoop<T> loop(batch, channels, grid.pixels());
  launch<kEarly>(shift_transpose_kernel<T>, loop.blocks(), 0, loop, ShiftTranspose(grad, channels, grid, shift),
                 Planes(dx, channels, grid.pixels()));
}

template <class T>
void shift_grad(Index batch, Index channels, Index pixels, const ShiftOffsets& shift, const T* grad, T* dx) {
  shift_transpose(batch, channels, {1, pixels, 1}, shift, grad, dx);
}

#define INSTANTIATE(T)                                                                         \
  template void shift(Index, Index, Index, const ShiftOffsets&, const T*, T*);                 \
  template void shift_transpose(Index, Index, const Grid&, const ShiftOffsets&, const T*, T*); \
  template void shift_grad(Index, Index, Index, const ShiftOffsets&, const T*, T*);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)
#undef INSTANTIATE

}  // namespace lit_shift::cuda
