// The input's channels in a wider block's output, and their gradient, on NCHW maps:
//   at stride 1  out = x
//   at stride 2  out[h][w] = the sum of x[2h-1 .. 2h+1][2w-1 .. 2w+1] / 9, with zeros outside
// and then any ReLU.
//
// A thread gathers all that one chunk of its result needs, so nothing is scattered. The tiling is that of
// elementwise.cuh.
#include "batch_norm.h"
#include "elementwise.cuh"

namespace lit_shift::cuda {
namespace {

// out = x where relu_out is positive, or everywhere if that is empty. Given x as relu_out, that is relu(x).
template <class T>
LIT_SHIFT_ELEMENTWISE relu_grad_kernel(const ElementwiseLoop<T> loop, const Planes<T> x,
                                       const Planes<T> relu_out, const Planes<T> out) {
  wait_then_start_next();
  const int c = loop.channel();
  for (const ChunkPosition pos : loop) {
    const Chunk values = x.load(pos, c), outs = relu_out.data ? relu_out.load(pos, c) : Chunk{};
    FloatChunk<T> y(values);
    if (relu_out.data) LIT_SHIFT_EACH_PIXEL(j) y[j] = relu_backward(y[j], FloatChunk<T>(outs)[j]);
    out.store(pos, c, y.rounded());
  }
}

template <class T>
LIT_SHIFT_KERNEL pool_kernel(const ElementwiseLoop<T> loop, const DeviceGrid size, const Planes<T> x, bool relu,
                             const Planes<T> out) {
  wait_then_start_next();
  const int c = loop.channel(), width = size.width.value;
  for (const ChunkPosition pos : loop) {
    const T* plane = x.at({pos.sample}, c);
    int h = size.out_width.divide(pos.pixel), w = pos.pixel - h * size.out_width.value;
    FloatChunk<T> y;
    float left = 0;  // the sum of the column that two windows share
    LIT_SHIFT_EACH_PIXEL(j) {
      const T* centre = plane + 2 * (h * width + w);
      const bool inside = j < pos.count, above = h > 0, below = 2 * h + 1 < size.height;
      const auto column = [=](int i, bool wanted) {
        return to_float(wanted && above ? centre[i - width] : T{}) + to_float(wanted ? centre[i] : T{}) +
               to_float(wanted && below ? centre[i + width] : T{});
      };
      if (j == 0) left = column(-1, w > 0);
      const float right = column(1, inside && 2 * w + 1 < width);
      y[j] = (left + column(0, inside) + right) * (1.0f / 9);
      left = right;
      if (++w == int(size.out_width.value)) w = 0, ++h, left = 0;
    }
    out.store(pos, c, relu ? y.relu_rounded() : y.rounded());
  }
}

// A pixel lies in one window, or in two along each odd coordinate.
template <class T>
LIT_SHIFT_ELEMENTWISE pool_grad_kernel(const ElementwiseLoop<T> loop, const DeviceGrid size,
                                       const Planes<T> grad, const Planes<T> dx) {
  wait_then_start_next();
  const int c = loop.channel(), pitch = size.out_width.value;
  for (const ChunkPosition pos : loop) {
    const T* plane = grad.at({pos.sample}, c);
    int h = size.width.divide(pos.pixel), w = pos.pixel - h * size.width.value;
    FloatChunk<T> y;
    LIT_SHIFT_EACH_PIXEL(j) {
      const T* window = plane + (h >> 1) * pitch + (w >> 1);
      const bool inside = j < pos.count, below = inside && h & 1 && h + 1 < size.height;
      const bool right = inside && w & 1 && w + 1 < int(size.width.value);
      y[j] = (to_float(inside ? window[0] : T{}) + to_float(right ? window[1] : T{}) +
              to_float(below ? window[pitch] : T{}) + to_float(below && right ? window[pitch + 1] : T{})) *
             (1.0f / 9);
      if (++w == int(size.width.value)) w = 0, ++h;
    }
    dx.store(pos, c, y.rounded());
  }
}

}  // namespace

template <class T>
void shortcut(Index batch, Index channels, const Grid& grid, const Planes<T>& x, bool relu, const Planes<T>& out) {
  const ElementwiseLoop<T> loop(batch, channels, out.pixels);
  if (grid.stride == 1) launch<kEarly>(relu_grad_kernel<T>, loop.blocks(), 0, loop, x, relu ? x : Planes<T>(), out);
  else launch<kEarly>(pool_kernel<T>, loop.blocks(), 0, loop, DeviceGrid(grid), x, relu, out);
}

template <class T>
Planes<T> shortcut_grad(Index batch, Index channels, const Grid& grid, const Planes<T>& grad,
                        const Planes<T>& relu_out, const Planes<T>& before_relu, const Planes<T>& dx) {
  const ElementwiseLoop<T> after(batch, channels, grad.pixels), before(batch, channels, dx.pixels);
  if (relu_out.data) launch<kEarly>(relu_grad_kernel<T>, after.blocks(), 0, after, grad, relu_out, before_relu);
  if (grid.stride == 1) return before_relu;
  launch<kEarly>(pool_grad_kernel<T>, before.blocks(), 0, before, DeviceGrid(grid), before_relu, dx);
  return dx;
}

#define INSTANTIATE(T)                                                                            \
  template void shortcut(Index, Index, const Grid&, const Planes<T>&, bool, const Planes<T>&);    \
  template Planes<T> shortcut_grad(Index, Index, const Grid&, const Planes<T>&, const Planes<T>&, \
                                   const Planes<T>&, const Planes<T>&);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)
#undef INSTANTIATE

}  // namespace lit_shift::cuda
