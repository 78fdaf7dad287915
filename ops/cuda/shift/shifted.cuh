// Reads a map through its shift.
//
// A shifted channel is one misaligned stretch of its sample, so chunks are loaded aligned and moved
// into place afterwards. The few at a sample's two ends, and all under a stride, are gathered.
#pragma once

#include "chunks.cuh"

namespace lit_shift::cuda {

// Batch-norm as y = scale*x + shift.
struct __align__(8) Affine {
  float scale, shift;

  LIT_SHIFT_DEVICE float operator()(float x) const { return fmaf(x, scale, shift); }
};

// The shifted map, sampled by the stride. With `norm`, it is the map after batch-norm and ReLU.
template <class T>
struct Shifted {
  const T* data;
  const Reach* reaches;
  const Affine* norm;
  int channels, length;
  Size size;

  Shifted(const T* map, Index count, const Grid& grid, const Shift& shift, const Affine* affine = nullptr)
      : data(map), reaches(shift.reaches), norm(affine), channels(count), length(count * grid.pixels()),
        size(grid) {}

  // Without the norm.
  LIT_SHIFT_DEVICE Chunk load(const Place& place, const Reach& reach) const {
    const unsigned offset = offset_of(reach, place.pixel);
    int seam;
    return is_run(offset) ? Run(sample_of(place) + offset).load() : gather(place, reach, seam);
  }

  // As a source of the tiled kernels; see tile.cuh. A run's second half is in the next slot, which
  // at a sample's end is the gap's.
  static constexpr int kGap = 1;

  LIT_SHIFT_DEVICE void start(Chunk* slot, const Place& place, int channel, bool wanted, bool last) const {
    if (!wanted) return;
    if (size.stride.value > 1) {
      if (place.count <= 0) return;
      const unsigned h = size.out_width.into(place.pixel), w = place.pixel - h * size.out_width.value;
      return ptx::prefetch_l2(sample_of(place) + offset_of(reaches[channel], sampled(h, w)));
    }
    const unsigned offset = offset_of(reaches[channel], place.pixel);
    const Run run(sample_of(place) + offset);
    if (Run<T>::fits(offset, 1, length)) copy_async(slot, run.aligned);
    if (last && Run<T>::fits(offset, 2, length)) copy_async(slot + 1, run.aligned + 1);
  }

  LIT_SHIFT_DEVICE void finish(Chunk* slot, const Place& place, int channel, bool wanted) const {
    __syncwarp();
    Chunk chunk = {};
    if (wanted && place.count > 0) {
      const Reach reach = reaches[channel];
      const unsigned offset = offset_of(reach, place.pixel);
      int seam = size.pixels - reach.pixel - place.pixel;
      if (is_run(offset)) {
        const Chunk low = slot[0], high = slot[1];
        chunk = Run(sample_of(place) + offset).from(low, high);
      } else {
        chunk = gather(place, reach, seam);
      }
      chunk = activated(chunk, reach.channel, seam, place.count);
    }
    __syncwarp();
    *slot = chunk;
  }

 private:
  LIT_SHIFT_DEVICE const T* sample_of(const Place& place) const { return data + Index(place.sample) * length; }

  LIT_SHIFT_DEVICE unsigned offset_of(const Reach& reach, unsigned pixel) const {
    const unsigned offset = reach.channel * size.pixels + reach.pixel + pixel;
    return min(offset, offset - length);
  }

  LIT_SHIFT_DEVICE unsigned sampled(unsigned h, unsigned w) const {
    return (h * size.width.value + w) * size.stride.value;
  }

  LIT_SHIFT_DEVICE bool is_run(unsigned offset) const {
    return size.stride.value == 1 && Run<T>::fits(offset, 2, length);
  }

  // `seam` gets the number of pixels before the chunk spills into the next plane.
  LIT_SHIFT_DEVICE Chunk gather(const Place& place, const Reach& reach, int& seam) const {
    const T* own = sample_of(place);
    unsigned h = size.out_width.into(place.pixel), w = place.pixel - h * size.out_width.value;
    Chunk chunk = {};
    seam = 0;
    LIT_SHIFT_EACH_PIXEL(j) {
      const unsigned pixel = sampled(h, w);
      if (j < place.count) {
        insert(chunk, j, own + offset_of(reach, pixel));
        seam += pixel < unsigned(size.pixels - reach.pixel);
      }
      if (++w == size.out_width.value) w = 0, ++h;
    }
    return chunk;
  }

  LIT_SHIFT_DEVICE Chunk activated(const Chunk& chunk, int channel, int seam, int count) const {
    const int next = channel + 1 == channels ? 0 : channel + 1;
    const bool whole = count >= kChunk<T>;
    if (!norm && whole) return chunk;
    Values<T> x(chunk);
    if (norm) {
      const Affine first = norm[seam > 0 ? channel : next];
      if (seam <= 0 || seam >= kChunk<T>) {
        LIT_SHIFT_EACH_PIXEL(j) x[j] = first(x[j]);
      } else {
        const Affine second = norm[next];
        LIT_SHIFT_EACH_PIXEL(j) x[j] = j < seam ? first(x[j]) : second(x[j]);
      }
    }
    if (!whole) LIT_SHIFT_EACH_PIXEL(j) x[j] = j < count ? x[j] : 0;
    return norm ? x.rectified() : x.rounded();
  }
};

}  // namespace lit_shift::cuda
