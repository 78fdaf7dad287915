// The input's channels in a wider block's output. Pooling has 3x3 windows, stride 2 and padding 1,
// and counts the padding.
#include "norm.h"
#include "sweep.cuh"

namespace lit_shift::cuda {
namespace {

// out = x where the gate is positive, which is relu(x) if x is the gate.
template <class T>
LIT_SHIFT_SWEEP gate_kernel(const Sweep<T> sweep, const Planes<T> x, const Planes<T> gate, const Planes<T> out) {
  take_turn();
  const int c = sweep.channel();
  for (const Place place : sweep) {
    const Chunk values = x.load(place, c), gates = gate.load(place, c);
    Values<T> y(values);
    LIT_SHIFT_EACH_PIXEL(j) y[j] = gated(y[j], Values<T>(gates)[j]);
    out.store(place, c, y.rounded());
  }
}

template <class T>
LIT_SHIFT_KERNEL pool_kernel(const Sweep<T> sweep, const Size size, const Planes<T> x, const Planes<T> out) {
  take_turn();
  const int c = sweep.channel(), width = size.width.value;
  for (const Place place : sweep) {
    const T* plane = x.at({place.sample}, c);
    int h = size.out_width.into(place.pixel), w = place.pixel - h * size.out_width.value;
    Values<T> y;
    float left = 0;  // the sum of the column that two windows share
    LIT_SHIFT_EACH_PIXEL(j) {
      const T* centre = plane + 2 * (h * width + w);
      const bool inside = j < place.count, above = h > 0, below = 2 * h + 1 < size.height;
      const auto column = [=](int i, bool wanted) {
        return widen(wanted && above ? centre[i - width] : T{}) + widen(wanted ? centre[i] : T{}) +
               widen(wanted && below ? centre[i + width] : T{});
      };
      if (j == 0) left = column(-1, w > 0);
      const float right = column(1, inside && 2 * w + 1 < width);
      y[j] = relu((left + column(0, inside) + right) * (1.0f / 9));
      left = right;
      if (++w == int(size.out_width.value)) w = 0, ++h, left = 0;
    }
    out.store(place, c, y.rounded());
  }
}

// A pixel lies in one window, or in two along each odd coordinate.
template <class T>
LIT_SHIFT_SWEEP unpool_kernel(const Sweep<T> sweep, const Size size, const Planes<T> grad, const Planes<T> dx) {
  take_turn();
  const int c = sweep.channel(), pitch = size.out_width.value;
  for (const Place place : sweep) {
    const T* plane = grad.at({place.sample}, c);
    int h = size.width.into(place.pixel), w = place.pixel - h * size.width.value;
    Values<T> y;
    LIT_SHIFT_EACH_PIXEL(j) {
      const T* window = plane + (h >> 1) * pitch + (w >> 1);
      const bool inside = j < place.count, below = inside && h & 1 && h + 1 < size.height;
      const bool right = inside && w & 1 && w + 1 < int(size.width.value);
      y[j] = (widen(inside ? window[0] : T{}) + widen(right ? window[1] : T{}) +
              widen(below ? window[pitch] : T{}) + widen(below && right ? window[pitch + 1] : T{})) *
             (1.0f / 9);
      if (++w == int(size.width.value)) w = 0, ++h;
    }
    dx.store(place, c, y.rounded());
  }
}

}  // namespace

template <class T>
void shortcut(Index batch, Index channels, const Grid& grid, const Planes<T>& x, const Planes<T>& out) {
  const Sweep<T> sweep(batch, channels, out.pixels);
  if (grid.stride == 1) launch<kEarly>(gate_kernel<T>, sweep.blocks(), 0, sweep, x, x, out);
  else launch<kEarly>(pool_kernel<T>, sweep.blocks(), 0, sweep, Size(grid), x, out);
}

template <class T>
void shortcut_grad(Index batch, Index channels, const Grid& grid, const Planes<T>& grad,
                   const Planes<T>& out, const Planes<T>& gated, const Planes<T>& dx) {
  const Sweep<T> after(batch, channels, out.pixels), before(batch, channels, dx.pixels);
  launch<kEarly>(gate_kernel<T>, after.blocks(), 0, after, grad, out, grid.stride == 1 ? dx : gated);
  if (grid.stride > 1) launch<kEarly>(unpool_kernel<T>, before.blocks(), 0, before, Size(grid), gated, dx);
}

#define INSTANTIATE(T)                                                                       \
  template void shortcut(Index, Index, const Grid&, const Planes<T>&, const Planes<T>&);     \
  template void shortcut_grad(Index, Index, const Grid&, const Planes<T>&, const Planes<T>&, \
                              const Planes<T>&, const Planes<T>&);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)

}  // namespace lit_shift::cuda
