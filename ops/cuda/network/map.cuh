// A map as the kernels see it, and the one way in which they write it. program.h has the layout.
#pragma once

#include "../divisor.cuh"
#include "../instructions.cuh"
#include "layout.h"

namespace lit_shift::cuda::network {

struct Pixel {
  int sample, index;
};

struct alignas(16) Quad {
  float values[kQuad];

  LIT_SHIFT_DEVICE void operator+=(const Quad other) {
    LIT_SHIFT_UNROLL for (int i = 0; i < kQuad; ++i) values[i] += other.values[i];
  }
};

template <class T>
using PackedQuad = Words<kQuad * sizeof(T)>;

template <class T>
LIT_SHIFT_DEVICE Quad unpacked(const PackedQuad<T> packed) {
  Quad quad;
  LIT_SHIFT_UNROLL for (int i = 0; i < kQuad; ++i) quad.values[i] = value_at<T>(packed.words, i);
  return quad;
}

template <class T>
struct NhwcMap {
  T* data;  // the first sample's first pixel
  int pitch, first, channels, height, width, pixels, halo, span, rows;
  FastDivisor by_width, by_pixels;

  NhwcMap() = default;
  NhwcMap(const Layout& layout, Index number, T* workspace) {
    const MapSpec& spec = layout.program.maps[number];
    const Plane plane = layout.plane(spec);
    data = workspace + layout.start(spec) + plane.halo * spec.pitch;
    pitch = spec.pitch, first = spec.first, channels = spec.channels;
    height = plane.height, width = plane.width, pixels = plane.pixels();
    halo = plane.halo, span = plane.span(), rows = layout.images.batch * pixels;
    by_width = FastDivisor(width), by_pixels = FastDivisor(pixels);
  }

  // Of the batch's pixels, counted without halos.
  LIT_SHIFT_DEVICE Pixel pixel(int row) const {
    const int sample = by_pixels.divide(row);
    return {sample, row - sample * pixels};
  }

  LIT_SHIFT_DEVICE T* at(Pixel pixel) const {
    return data + Index(pixel.sample * span + pixel.index) * pitch;
  }

  // Writes those columns of an aligned quad that lie in [begin, end), and their copies in the halo.
  LIT_SHIFT_DEVICE void store(Pixel pixel, int column, const Quad& quad, int begin, int end) const {
    T* row = at(pixel);
    const float* v = quad.values;
    if (column < begin || column + kQuad > end) {
      LIT_SHIFT_UNROLL for (int i = 0; i < kQuad; ++i) {
        if (begin <= column + i && column + i < end) row[column + i] = from_float<T>(v[i]);
      }
    } else if constexpr (sizeof(T) == 4) {
      *reinterpret_cast<Quad*>(row + column) = quad;
    } else {
      *reinterpret_cast<PackedQuad<T>*>(row + column) = {pack<T>(v[0], v[1]), pack<T>(v[2], v[3])};
    }
    if (pixel.index < halo) repeat<1>(row, pixel.index, column, quad, begin, end);
    if (pixels - pixel.index <= halo)
      repeat<-1>(row, pixels - 1 - pixel.index, column, quad, begin, end);
  }

 private:
  // A plane's start follows the previous plane's end, and its end precedes the next one's start. The
  // planes form a ring. A halo that is longer than a plane takes more than one turn.
  template <int kSide>
  LIT_SHIFT_DEVICE void repeat(T* row, int distance, int column, const Quad& quad, int begin,
                               int end) const {
    int columns[kQuad];
    LIT_SHIFT_UNROLL for (int i = 0; i < kQuad; ++i) columns[i] = column + i;
    _Pragma("unroll 1") for (; distance < halo; distance += pixels) {
      row += Index(kSide * pixels) * pitch;
      LIT_SHIFT_UNROLL for (int i = 0; i < kQuad; ++i) {
        const unsigned channel = columns[i] - first;
        const bool wraps = channel == (kSide > 0 ? 0 : channels - 1);
        if (channel < unsigned(channels)) columns[i] += kSide * (wraps ? channels - 1 : -1);
        if (begin <= column + i && column + i < end) row[columns[i]] = from_float<T>(quad.values[i]);
      }
    }
  }
};

}  // namespace lit_shift::cuda::network
