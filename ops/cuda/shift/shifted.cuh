// Reads a map through its shift.
//
// A shifted channel is one misaligned stretch of its sample, so chunks are loaded aligned and moved
// into place afterwards. At stride 2, each half of a chunk is every other pixel of such a chunk, if the
// rows are whole halves. Other strided chunks, and the few at a sample's two ends, are gathered.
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
  bool in_halves;

  ShiftedPlanes(const T* map, Index count, const Grid& grid, const ShiftOffsets& shift, const Affine* affine = nullptr)
      : data(map), plans(shift.plans), norm(affine), channels(count), length(count * grid.pixels()),
        size(grid), in_halves(grid.stride == 2 && grid.out_width() % (kChunk<T> / 2) == 0) {}

  // Without the norm.
  LIT_SHIFT_DEVICE Chunk load(const ChunkPosition& pos, const ChannelPlan& plan) const {
    const unsigned offset = offset_of(plan, pos.pixel);
    int seam;
    return is_consecutive(offset) ? UnalignedChunk(sample_of(pos) + offset).load() : gather(pos, plan, seam);
  }

  // As a source of the tiled kernels; see tile.cuh. A strided chunk's input is too long for a slot, so it
  // is fetched ahead into L2 instead.
  int gap() const { return size.stride.value == 1; }
  LIT_SHIFT_DEVICE bool needs_finish() const { return true; }

  LIT_SHIFT_DEVICE void start(Chunk* slot, const ChunkPosition& pos, int channel, bool wanted, bool last) const {
    if (!wanted) return;
    if (size.stride.value > 1) {
      if (pos.count > 0) ptx::prefetch_l2(sample_of(pos) + offset_of(plans[channel], sampled(pos.pixel)));
      return;
    }
    const unsigned offset = offset_of(plans[channel], pos.pixel);
    UnalignedChunk(sample_of(pos) + offset).start(slot, offset, length, last);
  }

  LIT_SHIFT_DEVICE void finish(Chunk* slot, const ChunkPosition& pos, int channel, bool wanted) const {
    __syncwarp();
    Chunk chunk = {};
    if (wanted && pos.count > 0) {
      const ChannelPlan plan = plans[channel];
      const unsigned offset = offset_of(plan, pos.pixel);
      int seam = size.pixels - plan.pixel - pos.pixel;
      if (is_consecutive(offset)) chunk = UnalignedChunk(sample_of(pos) + offset).finish(slot);
      else if (!in_halves || !load_halves(pos, plan, chunk, seam)) chunk = gather(pos, plan, seam);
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

  LIT_SHIFT_DEVICE unsigned sampled(unsigned out_pixel) const {
    const unsigned h = size.out_width.divide(out_pixel);
    return sampled(h, out_pixel - h * size.out_width.value);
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

  // As `gather`, but without zeros past the plane's end. Returns false at a sample's two ends.
  LIT_SHIFT_DEVICE bool load_halves(const ChunkPosition& pos, const ChannelPlan& plan, Chunk& chunk, int& seam) const {
    constexpr int kHalf = kChunk<T> / 2;
    const unsigned pixels[] = {sampled(pos.pixel), sampled(pos.pixel + kHalf)};
    const unsigned offsets[] = {offset_of(plan, pixels[0]), offset_of(plan, pixels[1])};
    if (!UnalignedChunk<T>::fits(offsets[0], 2, length) || !UnalignedChunk<T>::fits(offsets[1], 2, length))
      return false;
    seam = 0;
    LIT_SHIFT_UNROLL for (int half = 0; half < 2; ++half) {
      const Chunk run = UnalignedChunk(sample_of(pos) + offsets[half]).load();
      LIT_SHIFT_UNROLL for (int i = 0; i < 2; ++i) {
        const unsigned* pair = run.words + 2 * i;
        chunk.words[2 * half + i] = sizeof(T) == 4 ? pair[0] : __byte_perm(pair[0], pair[1], 0x5410);
      }
      seam += max(0, min(int(size.pixels - plan.pixel - pixels[half] + 1) >> 1, kHalf));
    }
    return true;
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
