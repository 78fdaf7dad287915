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
struct ShiftedPlanes {
  const T* data;
  const ChannelPlan* plans;
  const Affine* norm;
  int channels, length;
  DeviceGrid size;

  ShiftedPlanes(const T* map, Index count, const Grid& grid, const ShiftOffsets& shift, const Affine* affine = nullptr)
      : data(map), plans(shift.plans), norm(affine), channels(count), length(count * grid.pixels()),
        size(grid) {}

  // Without the norm.
  LIT_SHIFT_DEVICE Chunk load(const ChunkPosition& pos, const ChannelPlan& plan) const {
    const unsigned offset = offset_of(plan, pos.pixel);
    int seam;
    return is_consecutive(offset) ? UnalignedChunk(sample_of(pos) + offset).load() : gather(pos, plan, seam);
  }

  // As a source of the tiled kernels; see tile.cuh. An unaligned chunk's second half is in the next slot, which
  // at a sample's end is the gap's.
  static constexpr int kGap = 1;

  LIT_SHIFT_DEVICE void start(Chunk* slot, const ChunkPosition& pos, int channel, bool wanted, bool last) const {
    if (!wanted) return;
    if (size.stride.value > 1) {
      if (pos.count <= 0) return;
      const unsigned h = size.out_width.divide(pos.pixel), w = pos.pixel - h * size.out_width.value;
      return ptx::prefetch_l2(sample_of(pos) + offset_of(plans[channel], sampled(h, w)));
    }
    const unsigned offset = offset_of(plans[channel], pos.pixel);
    const UnalignedChunk run(sample_of(pos) + offset);
    if (UnalignedChunk<T>::fits(offset, 1, length)) copy_async(slot, run.aligned);
    if (last && UnalignedChunk<T>::fits(offset, 2, length)) copy_async(slot + 1, run.aligned + 1);
  }

  LIT_SHIFT_DEVICE void finish(Chunk* slot, const ChunkPosition& pos, int channel, bool wanted) const {
    __syncwarp();
    Chunk chunk = {};
    if (wanted && pos.count > 0) {
      const ChannelPlan plan = plans[channel];
      const unsigned offset = offset_of(plan, pos.pixel);
      int seam = size.pixels - plan.pixel - pos.pixel;
      if (is_consecutive(offset)) {
        const Chunk low = slot[0], high = slot[1];
        chunk = UnalignedChunk(sample_of(pos) + offset).from(low, high);
      } else {
        chunk = gather(pos, plan, seam);
      }
      chunk = bn_relu(chunk, plan.channel, seam, pos.count);
    }
    __syncwarp();
    *slot = chunk;
  }

 private:
  LIT_SHIFT_DEVICE const T* sample_of(const ChunkPosition& pos) const { return data + Index(pos.sample) * length; }

  LIT_SHIFT_DEVICE unsigned offset_of(const ChannelPlan& plan, unsigned pixel) const {
    const unsigned offset = plan.channel * size.pixels + plan.pixel + pixel;
    return min(offset, offset - length);
  }

  LIT_SHIFT_DEVICE unsigned sampled(unsigned h, unsigned w) const {
    return (h * size.width.value + w) * size.stride.value;
  }

  LIT_SHIFT_DEVICE bool is_consecutive(unsigned offset) const {
    return size.stride.value == 1 && UnalignedChunk<T>::fits(offset, 2, length);
  }

  // `seam` gets the number of pixels before the chunk spills into the next plane.
  LIT_SHIFT_DEVICE Chunk gather(const ChunkPosition& pos, const ChannelPlan& plan, int& seam) const {
    const T* own = sample_of(pos);
    unsigned h = size.out_width.divide(pos.pixel), w = pos.pixel - h * size.out_width.value;
    Chunk chunk = {};
    seam = 0;
    LIT_SHIFT_EACH_PIXEL(j) {
      const unsigned pixel = sampled(h, w);
      if (j < pos.count) {
        insert(chunk, j, own + offset_of(plan, pixel));
        seam += pixel < unsigned(size.pixels - plan.pixel);
      }
      if (++w == size.out_width.value) w = 0, ++h;
    }
    return chunk;
  }

  LIT_SHIFT_DEVICE Chunk bn_relu(const Chunk& chunk, int channel, int seam, int count) const {
    const int next = channel + 1 == channels ? 0 : channel + 1;
    const bool whole = count >= kChunk<T>;
    if (!norm && whole) return chunk;
    FloatChunk<T> x(chunk);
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
    return norm ? x.relu_rounded() : x.rounded();
  }
};

}  // namespace lit_shift::cuda
