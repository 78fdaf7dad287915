// out = relu(bias + a 3×3 convolution), from float32 images in planes to a channels-last map.
//
// The arithmetic is exact float32 for every type of map. A block takes 64 pixels and kStemColumns
// columns, and a thread two quads of one pixel. The input's channels come three at a time, with their
// weights in shared memory, so all the loads for a colour image are in flight together.
#include "kernels.h"
#include "map.cuh"

namespace lit_shift::cuda::network {
namespace {

constexpr int kChannels = 3, kTaps = 9, kQuads = kStemColumns / kQuad;
constexpr int kPixelThreads = kQuads / 2, kPixels = kThreads / kPixelThreads;
using Weights = Quad[kChannels * kTaps][kQuads];

template <class T>
LIT_SHIFT_KERNEL folded_stem_kernel(const float* images, const Images shape, int stride, const Quad* constants,
                                    const FastDivisor tiles, const NhwcMap<T> target) {
  start_next_kernel();
  const int row_tile = tiles.divide(blockIdx.x), first_quad = (blockIdx.x - row_tile * tiles.value) * kQuads;
  const int row = row_tile * kPixels + threadIdx.x / kPixelThreads, quad = threadIdx.x % kPixelThreads;
  const Pixel pixel = target.pixel(min(row, target.rows - 1));
  const int y = target.by_width.divide(pixel.index), x = pixel.index - y * target.width;
  const int channels = shape.channels, height = shape.height, width = shape.width;
  const Index plane = shape.height * shape.width;
  const float* centre = images + Index(pixel.sample) * channels * plane + (Index(y) * width + x) * stride;

  auto& weights = shared<Weights>();
  Quad sums[] = {constants[first_quad + quad], constants[first_quad + quad + kPixelThreads]};
  for (int done = 0; done < channels; done += kChannels, centre += kChannels * plane) {
    if (done) __syncthreads();
    if (const int tap = threadIdx.x / kQuads; tap < kChannels * kTaps) {
      const bool valid = done + tap / kTaps < channels;
      const Index source = Index(valid ? 1 + done * kTaps + tap : 0) * tiles.value * kQuads + first_quad;
      copy_async(&weights[tap][threadIdx.x % kQuads], constants + source + threadIdx.x % kQuads, valid);
    }
    commit_copies();
    float values[kChannels * kTaps];
    LIT_SHIFT_UNROLL for (int tap = 0; tap < kChannels * kTaps; ++tap) {
      const int channel = tap / kTaps, dy = tap / 3 % 3 - 1, dx = tap % 3 - 1;
      const bool inside = done + channel < channels && unsigned(y * stride + dy) < unsigned(height) &&
                          unsigned(x * stride + dx) < unsigned(width);
      values[tap] = inside ? centre[channel * plane + dy * width + dx] : 0;
    }
    wait_for_copies();
    __syncthreads();
    LIT_SHIFT_UNROLL for (int tap = 0; tap < kChannels * kTaps; ++tap) {
      LIT_SHIFT_UNROLL for (int half = 0; half < 2; ++half) {
        const Quad w = weights[tap][quad + half * kPixelThreads];
        LIT_SHIFT_UNROLL for (int i = 0; i < kQuad; ++i) sums[half].values[i] += values[tap] * w.values[i];
      }
    }
  }
  LIT_SHIFT_UNROLL for (int half = 0; half < 2; ++half) {
    LIT_SHIFT_UNROLL for (float& value : sums[half].values) value = relu(value);
    const int column = (first_quad + quad + half * kPixelThreads) * kQuad;
    if (row < target.rows && column < target.pitch) target.store(pixel, column, sums[half], 0, target.pitch);
  }
}

}  // namespace

template <class T>
void stem(const Layout& layout, const float* images, T* workspace) {
  const Step& step = layout.program.steps[0];
  const NhwcMap<T> target(layout, step.target, workspace);
  const Index tiles = ceil_div(target.pitch, kStemColumns);
  launch(folded_stem_kernel<T>, ceil_div(target.rows, kPixels) * tiles, sizeof(Weights), images, layout.images,
         1 << layout.program.maps[step.target].level,
         reinterpret_cast<const Quad*>(&layout.program.constants[step.offset]), FastDivisor(tiles), target);
}

#define LIT_SHIFT_INSTANTIATE(T) template void stem(const Layout&, const float*, T*);
LIT_SHIFT_EACH_TYPE(LIT_SHIFT_INSTANTIATE)

}  // namespace lit_shift::cuda::network
