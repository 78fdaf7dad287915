// The stem: a product whose source is the image's 3x3 patches, then batch-norm and ReLU.
#include "correlate.cuh"
#include "norm.cuh"

namespace lit_shift::cuda {
namespace {

template <class T>
struct Activated {
  Rows<T> x;
  const Affine* norm;

  LIT_SHIFT_DEVICE auto at(Index sample, int pixel) const {
    return [xs = x.at(sample, pixel), norm = norm](int row) { return relu(norm[row](xs(row))); };
  }
};

}  // namespace

template <class T>
void stem(const StemShape& s, const T* x, const ConvNormOf<T>& layer, T* out) {
  const Columns columns{s.batch, int(s.grid.out_pixels())};
  const auto norm = normalised(layer.norm, columns, [&](Moments* moments) {
    multiply<T>({layer.weight, 1, int(s.out), int(s.taps()), false, columns, moments},
                Patches<T>{x, int(s.in), Size(s.grid)}, store_in(layer.map, s.out, columns));
  });
  write(Activated<T>{rows_of(layer.map, s.out, columns), norm.at()}, columns, s.out, out);
}

template <class T>
void stem_grad(const StemShape& s, const T* grad, const T*, const T* x, const ConvNormOf<T>& layer,
               LayerGrads grads) {
  const Columns columns{s.batch, int(s.grid.out_pixels())};
  const auto norm = affine_of(layer.norm);
  const ThroughRelu<T> arriving{rows_of(grad, s.out, columns), rows_of(layer.map, s.out, columns),
                                norm.at()};
  const auto backward = backward_of(layer.norm, arriving, columns, grads);
  correlate<T>({1, int(s.out), int(s.taps()), columns},
               BehindNorm<ThroughRelu<T>>{arriving, backward.at()},
               Patches<T>{x, int(s.in), Size(s.grid)}, grads.weight);
}

#define INSTANTIATE(T)                                                                          \
  template void stem(const StemShape&, const T*, const ConvNormOf<T>&, T*);                     \
  template void stem_grad(const StemShape&, const T*, const T*, const T*, const ConvNormOf<T>&, \
                          LayerGrads);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)

}  // namespace lit_shift::cuda
