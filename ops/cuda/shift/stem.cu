// The stem, on NCHW maps:  out = relu(batch_norm(conv3x3(x))).
//
// The image's 3x3 patches are stored (im2col) as a map of 9 * in channels, which makes it the 1x1 convolution
// of gemm.cu. An image has few channels, so that map is about as large as the output. The backward pass
// makes it again.
#include "conv.h"
#include "batch_norm.h"
#include "elementwise.cuh"

namespace lit_shift::cuda {
namespace {

// Channel 9*c + 3*i + j of the patches is channel c's tap (i, j), with zero padding.
template <class T>
LIT_SHIFT_ELEMENTWISE im2col_kernel(const ElementwiseLoop<T> loop, const DeviceGrid size, const Planes<T> x,
                                    const Planes<T> out) {
  wait_then_start_next();
  const int c = loop.channel();
  const unsigned top = c % 9 / 3 - 1, left = c % 3 - 1;
  for (const ChunkPosition pos : loop) {
    const T* plane = x.at({pos.sample}, c / 9);
    unsigned h = size.out_width.divide(pos.pixel), w = pos.pixel - h * size.out_width.value;
    Chunk chunk = {};
    LIT_SHIFT_EACH_PIXEL(j) {
      const unsigned row = h * size.stride.value + top, column = w * size.stride.value + left;
      if (j < pos.count && row < unsigned(size.height) && column < size.width.value)
        insert(chunk, j, plane + (row * size.width.value + column));
      if (++w == size.out_width.value) w = 0, ++h;
    }
    out.store(pos, c, chunk);
  }
}

template <class T>
struct Im2col {
  Workspace<T> workspace;
  Planes<T> planes;

  Im2col(const StemShape& s, const T* x)
      : workspace(size_of(s)), planes(workspace.at(), s.taps(), s.grid.out_pixels()) {
    const ElementwiseLoop<T> loop(s.batch, s.taps(), planes.pixels);
    launch<kEarly>(im2col_kernel<T>, loop.blocks(), 0, loop, DeviceGrid(s.grid),
                   Planes(x, s.in, s.grid.pixels()), planes);
  }

  static Index size_of(const StemShape& s) {
    if (s.taps() * s.grid.out_pixels() > INT32_MAX)
      fail("on a GPU, a sample's 3x3 patches must have fewer than 2^31 elements");
    return s.batch * s.taps() * s.grid.out_pixels();
  }
};

template <class T>
Planes<T> like_output(const StemShape& s, const T* map) {
  return {map, s.out, s.grid.out_pixels()};
}

}  // namespace

template <class T>
void stem(const StemShape& s, const T* x, const ConvBnOf<T>& layer, T* out) {
  const BnInput<T> bn_input{layer.norm, s.batch, like_output(s, layer.conv_out)};
  const auto moments = gemm(pack_weights<T>({WeightView(layer.weight, 1, s.out, s.taps())})[0], Im2col(s, x).planes,
                            s.batch, {.out = bn_input.x, .collect_stats = layer.norm.use_batch_stats}, s.tf32);
  bn_add(bn_input, moments.sums, {}, true, like_output(s, out));
}

template <class T>
void stem_grad(const StemShape& s, const T* grad, const T* out, const T* x, const ConvBnOf<T>& layer,
               ConvBnGrads grads) {
  const Workspace<T> workspace(s.batch * s.out * s.grid.out_pixels());
  const Planes<T> dy = like_output(s, workspace.at());
  bn_add_grad({layer.norm, s.batch, like_output(s, layer.conv_out)}, like_output(s, grad), like_output(s, out), dy,
              grads, dy);
  WeightGrads weight_grads(s.tf32);
  weight_grads.add(WeightView(nullptr, 1, s.out, s.taps()), dy, Im2col(s, x).planes, s.batch, grads.weight);
  weight_grads.finish();
}

#define INSTANTIATE(T)                                                                        \
  template void stem(const StemShape&, const T*, const ConvBnOf<T>&, T*);                     \
  template void stem_grad(const StemShape&, const T*, const T*, const T*, const ConvBnOf<T>&, \
                          ConvBnGrads);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)
#undef INSTANTIATE

}  // namespace lit_shift::cuda
