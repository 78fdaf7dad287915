// The operands of the tiled kernels. A source is a matrix with a row for each channel and a column
// for each pixel of the batch: `at(sample, pixel)` gives a column, and the column gives each row.
// Neighbouring threads take neighbouring pixels, so their loads coalesce however they are shifted.
//
// A sample has fewer than 2^31 elements, so offsets within one are 32-bit.
#pragma once

#include "../launch.cuh"
#include "kernels.h"

namespace lit_shift::cuda {

// Batch-norm as y = scale*x + shift.
struct __align__(8) Affine {
  float scale, shift;

  LIT_SHIFT_DEVICE float operator()(float x) const { return fmaf(x, scale, shift); }
};

// Its backward pass, as dx = slope*dy + bend*(x - mean) + offset.
struct __align__(16) Backward {
  float slope, bend, mean, offset;

  LIT_SHIFT_DEVICE float operator()(float dy, float x) const {
    return slope * dy + bend * (x - mean) + offset;
  }
};

struct Size {
  int height, width, stride, out_height, out_width;

  explicit Size(const Grid& g)
      : height(g.height), width(g.width), stride(g.stride), out_height(g.out_height()),
        out_width(g.out_width()) {}

  constexpr int pixels() const { return height * width; }
  // The pixel that the stride samples for an output pixel.
  constexpr int sampled(int p) const {
    return stride == 1 ? p : (p / out_width * width + p % out_width) * stride;
  }
};

// Channels of a dense map; `data` may start at any of them.
template <class T>
struct Rows {
  const T* data;
  int sample_length, pixels;

  LIT_SHIFT_DEVICE auto at(Index sample, int pixel) const {
    const T* column = data + sample * sample_length + pixel;
    return [column, pitch = pixels](int row) { return widen(column[row * pitch]); };
  }
};

// An element of the unshifted map.
struct Element {
  int channel, offset;
};

// Where pixel p of the shifted channel that has this reach lies. It may spill into the next plane.
LIT_SHIFT_DEVICE Element locate(const Reach reach, int p, int channels, int pixels) {
  const bool spills = p >= pixels - reach.pixel;
  const int next = reach.channel + 1 == channels ? 0 : reach.channel + 1;
  const int channel = spills ? next : reach.channel;
  return {channel, channel * pixels + (p + (reach.pixel - (spills ? pixels : 0)))};
}

// The shifted map, sampled by the stride. With `norm`, it is the map after batch-norm and ReLU.
template <class T>
struct Shifted {
  const T* data;
  const Reach* reaches;
  const Affine* norm;
  int channels;
  Size size;

  LIT_SHIFT_DEVICE auto at(Index sample, int pixel) const {
    const T* own = data + sample * channels * size.pixels();
    return [own, p = size.sampled(pixel), self = *this](int row) {
      const Element e = locate(self.reaches[row], p, self.channels, self.size.pixels());
      const float x = widen(own[e.offset]);
      return self.norm ? relu(self.norm[e.channel](x)) : x;
    };
  }
};

// The nine neighbours in each channel, with zero padding.
template <class T>
struct Patches {
  const T* data;
  int channels;
  Size size;

  LIT_SHIFT_DEVICE auto at(Index sample, int pixel) const {
    const T* own = data + sample * channels * size.pixels();
    const int top = pixel / size.out_width * size.stride - 1;
    const int left = pixel % size.out_width * size.stride - 1;
    return [own, top, left, height = size.height, width = size.width](int row) {
      const int h = top + row % 9 / 3, w = left + row % 3;
      const bool inside = 0 <= h && h < height && 0 <= w && w < width;
      return inside ? widen(own[(row / 9 * height + h) * width + w]) : 0.0f;
    };
  }
};

// A gradient as it reaches a batch-norm, and that batch-norm's input.
struct Arriving {
  float dy, x;
};

// For relu(norm(x)), whose gradient is `grad`.
template <class T>
struct ThroughRelu {
  Rows<T> grad, x;
  const Affine* norm;

  LIT_SHIFT_DEVICE auto at(Index sample, int pixel) const {
    return [grads = grad.at(sample, pixel), xs = x.at(sample, pixel), norm = norm](int row) {
      const float value = xs(row);
      return Arriving{gated(grads(row), norm[row](value)), value};
    };
  }
};

// The gradient of a batch-norm's input, from a source of `Arriving`.
template <class Source>
struct BehindNorm {
  Source source;
  const Backward* backward;

  LIT_SHIFT_DEVICE auto at(Index sample, int pixel) const {
    return [column = source.at(sample, pixel), backward = backward](int row) {
      const Arriving a = column(row);
      return backward[row](a.dy, a.x);
    };
  }
};

// The columns of a source.
struct Columns {
  Index batch;
  int pixels;

  constexpr Index count() const { return batch * pixels; }

  struct Place {
    Index sample;
    int pixel;
  };

  // Columns past the end repeat the last one. 64-bit division is slow, and seldom needed.
  constexpr Place operator[](Index column) const {
    column = column < count() ? column : count() - 1;
    const Index sample = column >> 32 ? column / pixels : unsigned(column) / unsigned(pixels);
    return {sample, int(column - sample * pixels)};
  }
};

}  // namespace lit_shift::cuda
