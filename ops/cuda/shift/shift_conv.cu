// The grouped 1x1 convolution of a shifted map. The shifts are in the forward pass's and the weight
// gradient's load addresses, and in the input gradient's store addresses.
#include "correlate.cuh"
#include "product.cuh"
#include "shifted_conv.h"
#include "strays.cuh"

namespace lit_shift::cuda {
namespace {

// Sends the gradient of the shifted map back to where each element came from. An output pixel
// stands for a stride x stride cell of that map, whose other pixels get zero.
template <class T>
struct Unshift {
  T* dx;
  Shift shift;
  Index batch;
  int channels;
  Size size;

  LIT_SHIFT_DEVICE auto at(Index sample, int pixel) const {
    T* own = dx + sample * channels * size.pixels();
    const int corner = size.sampled(pixel);
    const int down = min(size.stride, size.height - corner / size.width);
    const int across = min(size.stride, size.width - corner % size.width);
    return [own, corner, down, across, self = *this](int row, float y) {
      const Reach reach = self.shift.reaches[row];
      for (int h = 0; h < down; ++h) {
        for (int w = 0; w < across; ++w) {
          const int p = corner + h * self.size.width + w;
          if (reach.begin <= p && p < reach.end)
            own[locate(reach, p, self.channels, self.size.pixels()).offset] = narrow<T>(h || w ? 0 : y);
        }
      }
    };
  }

  Index extra_threads() const { return batch * shift.stray_count; }

  // Strays are few, so each computes its own dot products.
  LIT_SHIFT_DEVICE void extra(Index index, const Product& job, const Rows<T>& grad) const {
    gather_strays(index, shift, batch, channels * size.pixels(), dx, [&](Index n, int c, int p) {
      const int h = p / size.width, w = p % size.width, group = c / job.rows;
      if (h % size.stride || w % size.stride) return 0.0f;
      const auto column = grad.at(n, h / size.stride * size.out_width + w / size.stride);
      float sum = 0;
      for (int k = 0; k < job.depth; ++k)
        sum += widen(narrow<T>(job.weight[job.at(group, c % job.rows, k)])) * column(group * job.depth + k);
      return sum;
    });
  }
};

Columns columns_of(const ConvShape& s) { return {s.batch, int(s.grid.out_pixels())}; }

// The convolution's slice of the result, or of its gradient.
template <class T>
Rows<T> slice_of(const ConvShape& s, const T* result) {
  return {result + s.out_at(0, 0), int(s.out_at(1, 0) - s.out_at(0, 0)), columns_of(s).pixels};
}

template <class T>
Shifted<T> input_of(const ConvShape& s, const T* x, const Affine* norm) {
  return {x, s.shift.reaches, norm, int(s.in), Size(s.grid)};
}

}  // namespace

template <class T>
void shifted_conv(const ConvShape& s, const T* x, const Affine* norm, const float* weight,
                  const float* bias, T* out, Moments* moments) {
  const int groups = s.groups, rows = s.out / groups, depth = s.in / groups;
  const Rows<T> slice = slice_of(s, out);
  multiply<T>({weight, groups, rows, depth, false, columns_of(s), moments}, input_of(s, x, norm),
              Store<T>{{}, out + s.out_at(0, 0), slice.sample_length, slice.pixels, bias});
}

template <class T>
void shifted_conv_weight_grad(const ConvShape& s, const T* grad, const T* x, const Affine* norm,
                              float* dw) {
  const int groups = s.groups, rows = s.out / groups, depth = s.in / groups;
  correlate<T>({groups, rows, depth, columns_of(s)}, slice_of(s, grad), input_of(s, x, norm), dw);
}

template <class T>
void shift_conv(const ConvShape& s, const T* x, const float* weight, const float* bias, T* out) {
  shifted_conv(s, x, nullptr, weight, bias, out, nullptr);
}

template <class T>
void shift_conv_weight_grad(const ConvShape& s, const T* grad, const T* x, float* dw) {
  shifted_conv_weight_grad(s, grad, x, nullptr, dw);
}

template <class T>
void shift_conv_input_grad(const ConvShape& s, const T* grad, const float* weight, T* dx) {
  const int groups = s.groups, rows = s.in / groups, depth = s.out / groups;
  multiply<T>({weight, groups, rows, depth, true, columns_of(s)}, slice_of(s, grad),
              Unshift<T>{dx, s.shift, s.batch, int(s.in), Size(s.grid)});
}

#define INSTANTIATE(T)                                                                              \
  template void shifted_conv(const ConvShape&, const T*, const Affine*, const float*, const float*, \
                             T*, Moments*);                                                         \
  template void shifted_conv_weight_grad(const ConvShape&, const T*, const T*, const Affine*,       \
                                         float*);                                                   \
  template void shift_conv(const ConvShape&, const T*, const float*, const float*, T*);             \
  template void shift_conv_weight_grad(const ConvShape&, const T*, const T*, float*);               \
  template void shift_conv_input_grad(const ConvShape&, const T*, const float*, T*);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)

}  // namespace lit_shift::cuda
