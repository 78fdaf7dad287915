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
  // The even pixels of the even rows are sampled, and a chunk meets only one such row. So the gradients
  // of its pixels are consecutive.
  bool halved;

  ShiftTranspose(const T* grad, Index channels, const Grid& grid, const ShiftOffsets& shift)
      : data(grad), plans(shift.plans), readers(shift.readers), plane(grid.out_pixels()),
        length(channels * plane), size(grid),
        halved(grid.stride == 2 && grid.width % 2 == 0 && grid.width >= kChunk<T>) {}

  LIT_SHIFT_DEVICE FloatChunk<T> load(const ChunkPosition& pos, const ChannelPlan& plan) const {
    const T* own = data + Index(pos.sample) * length;
    FloatChunk<T> sum;
    _Pragma("unroll 1") for (int i = plan.first_reader; i < plan.end_reader; ++i) {
      const Reader reader = readers[i];
      // The chunk's pixels [begin, end) are the reader's from `pixel + begin` on.
      int begin = reader.begin - pos.pixel, end = reader.end - pos.pixel;
      if (end <= 0 || begin >= kChunk<T>) continue;
      const int pixel = pos.pixel + reader.offset;
      const unsigned row = reader.channel * plane;
      const unsigned offset = row + (halved ? keep_even_row(pixel, begin, end) : pixel);
      if (begin >= min(end, kChunk<T>)) continue;
      if ((halved || size.stride.value == 1) && UnalignedChunk<T>::fits(offset, 2, length)) {
        const Chunk loaded = UnalignedChunk(own + offset).load();
        const FloatChunk<T> run(halved ? spread(loaded, pixel & 1) : loaded);
        if (begin <= 0 && end >= kChunk<T>) LIT_SHIFT_EACH_PIXEL(j) sum[j] += run[j];
        else LIT_SHIFT_EACH_PIXEL(j) sum[j] += begin <= j && j < end ? run[j] : 0;
      } else {
        add_sampled(sum, own + row, pixel, begin, end);
      }
    }
    return sum;
  }

 private:
  // Narrows [begin, end) to the chunk's even row, and returns the place of the gradient of its pixel 0 or 1.
  LIT_SHIFT_DEVICE int keep_even_row(int pixel, int& begin, int& end) const {
    const int h = (size.width.divide(pixel + max(begin, 0)) + 1) & ~1, row_begin = h * size.width.value - pixel;
    begin = max(begin, row_begin), end = min(end, row_begin + int(size.width.value));
    return (pixel + 1 - h * int(size.out_width.value)) >> 1;
  }

  // A chunk's first half at the even pixels, or at the odd ones, between zeros.
  static LIT_SHIFT_DEVICE Chunk spread(const Chunk& run, bool odd) {
    Chunk chunk;
    LIT_SHIFT_UNROLL for (int i = 0; i < 4; ++i) {
      if constexpr (sizeof(T) == 4) chunk.words[i] = i % 2 == odd ? run.words[i / 2] : 0;
      else chunk.words[i] = (run.words[i / 2] >> i % 2 * 16 & 0xffff) << 16 * odd;
    }
    return chunk;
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
