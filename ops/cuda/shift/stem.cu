// The stem: a 1x1 convolution of the image's 3x3 patches, then batch-norm and ReLU.
#include "conv.h"
#include "norm.h"
#include "sweep.cuh"

namespace lit_shift::cuda {
namespace {

// Channel 9*c + 3*i + j of the patches is channel c's tap (i, j), with zero padding.
template <class T>
LIT_SHIFT_SWEEP patches_kernel(const Sweep<T> sweep, const Size size, const Planes<T> x, const Planes<T> out) {
  take_turn();
  const int c = sweep.channel();
  const unsigned top = c % 9 / 3 - 1, left = c % 3 - 1;
  for (const Place place : sweep) {
    const T* plane = x.at({place.sample}, c / 9);
    unsigned h = size.out_width.into(place.pixel), w = place.pixel - h * size.out_width.value;
    Chunk chunk = {};
    LIT_SHIFT_EACH_PIXEL(j) {
      const unsigned row = h * size.stride.value + top, column = w * size.stride.value + left;
      if (j < place.count && row < unsigned(size.height) && column < size.width.value)
        insert(chunk, j, plane + (row * size.width.value + column));
      if (++w == size.out_width.value) w = 0, ++h;
    }
    out.store(place, c, chunk);
  }
}

template <class T>
struct Patches {
  Scratch<T> room;
  Planes<T> planes;

  Patches(const StemShape& s, const T* x)
      : room(size_of(s)), planes(room.at(), s.taps(), s.grid.out_pixels()) {
    const Sweep<T> sweep(s.batch, s.taps(), planes.pixels);
    launch<kEarly>(patches_kernel<T>, sweep.blocks(), 0, sweep, Size(s.grid), Planes(x, s.in, s.grid.pixels()), planes);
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
void stem(const StemShape& s, const T* x, const ConvNormOf<T>& layer, T* out) {
  const Normed<T> normed{layer.norm, s.batch, like_output(s, layer.map)};
  const auto moments = gemm(pack_weights<T>({Weight(layer.weight, 1, s.out, s.taps())})[0], Patches(s, x).planes,
                            s.batch, {.out = normed.x, .measure = layer.norm.measure}, s.tf32);
  activate(normed, moments.sums, {}, like_output(s, out));
}

template <class T>
void stem_grad(const StemShape& s, const T* grad, const T* out, const T* x, const ConvNormOf<T>& layer,
               LayerGrads grads) {
  const Scratch<T> room(s.batch * s.out * s.grid.out_pixels());
  const Planes<T> dy = like_output(s, room.at());
  activate_grad({layer.norm, s.batch, like_output(s, layer.map)}, like_output(s, grad), like_output(s, out), dy,
                grads, dy);
  WeightGrads weight_grads(s.tf32);
  weight_grads.add(Weight(nullptr, 1, s.out, s.taps()), dy, Patches(s, x).planes, s.batch, grads.weight);
  weight_grads.finish();
}

#define INSTANTIATE(T)                                                                          \
  template void stem(const StemShape&, const T*, const ConvNormOf<T>&, T*);                     \
  template void stem_grad(const StemShape&, const T*, const T*, const T*, const ConvNormOf<T>&, \
                          LayerGrads);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)

}  // namespace lit_shift::cuda
