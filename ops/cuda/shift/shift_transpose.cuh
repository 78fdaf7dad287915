// The transposed shift: reads the gradient of a shifted, sampled map at the pixels of the map itself.
// A chunk adds up what its channel's readers hold for it, so nothing is scattered.
#pragma once

#include "chunks.cuh"

namespace lit_shift::cuda {

template <class T>
struct ShiftTranspose {
  const T* data;
  const ChannelPlan* plans;
  const Reader* readers;
  int plane, length;  // of the gradient
  DeviceGrid size;

  ShiftTranspose(const T* grad, Index channels, const Grid& grid, const ShiftOffsets& shift)
      : data(grad), plans(shift.plans), readers(shift.readers), plane(grid.out_pixels()),
        length(channels * plane), size(grid) {}

  LIT_SHIFT_DEVICE FloatChunk<T> load(const ChunkPosition& pos, const ChannelPlan& plan) const {
    const T* own = data + Index(pos.sample) * length;
    FloatChunk<T> sum;
    _Pragma("unroll 1") for (int i = plan.first_reader; i < plan.end_reader; ++i) {
      const Reader reader = readers[i];
      // The chunk's pixels [begin, end) are the reader's from `pixel + begin` on.
      const int begin = reader.begin - pos.pixel, end = reader.end - pos.pixel;
      if (end <= 0 || begin >= kChunk<T>) continue;
      const int pixel = pos.pixel + reader.offset;
      const unsigned row = reader.channel * plane;
      if (size.stride.value == 1 && UnalignedChunk<T>::fits(row + pixel, 2, length)) {
        const FloatChunk<T> run(UnalignedChunk(own + (row + pixel)).load());
        if (begin <= 0 && end >= kChunk<T>) LIT_SHIFT_EACH_PIXEL(j) sum[j] += run[j];
        else LIT_SHIFT_EACH_PIXEL(j) sum[j] += begin <= j && j < end ? run[j] : 0;
      } else if (size.stride.value == 2 && size.width.value % 2 == 0) {
        add_halved(sum, own + row, pixel, begin, end);
      } else {
        add_sampled(sum, own + row, pixel, begin, end);
      }
    }
    return sum;
  }

 private:
  // At stride 2 and an even width, the even pixels of the even rows are sampled.
  LIT_SHIFT_DEVICE void add_halved(FloatChunk<T>& sum, const T* row, int pixel, int begin, int end) const {
    const int odd = pixel & 1;
    float found[kChunk<T> / 2];
    LIT_SHIFT_UNROLL for (int i = 0; i < kChunk<T> / 2; ++i) {
      const int j = 2 * i + odd;
      const unsigned p = pixel + j, h = size.width.divide(p);
      const bool sampled = begin <= j && j < end && h % 2 == 0;
      found[i] = to_float(sampled ? row[(p - h * size.out_width.value) / 2] : T{});
    }
    LIT_SHIFT_EACH_PIXEL(j) if (j % 2 == odd) sum[j] += found[j / 2];
  }

  LIT_SHIFT_DEVICE void add_sampled(FloatChunk<T>& sum, const T* row, int pixel, int begin, int end) const {
    Chunk found = {};
    LIT_SHIFT_EACH_PIXEL(j) {
      const unsigned p = pixel + j, h = size.width.divide(p), w = p - h * size.width.value;
      const unsigned down = size.stride.divide(h), across = size.stride.divide(w);
      if (begin <= j && j < end && (down * size.width.value + across) * size.stride.value == p)
        insert(found, j, row + (down * size.out_width.value + across));
    }
    LIT_SHIFT_EACH_PIXEL(j) sum[j] += FloatChunk<T>(found)[j];
  }
};

}  // namespace lit_shift::cuda
