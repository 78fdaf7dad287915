// From the last map to the float32 result: its planes, their means, or a linear layer of the means.
#include "kernels.h"
#include "map.cuh"

namespace lit_shift::cuda::network {
namespace {

template <class T>
LIT_SHIFT_KERNEL planes_kernel(const Map<T> map, float* out) {
  const Index plane = thread_index() / map.pixels;
  const Pixel pixel{int(plane / map.channels), int(thread_index() - plane * map.pixels)};
  wait_for_previous_kernel();
  if (thread_index() < Index(map.rows) * map.channels)
    out[thread_index()] = widen(map.at(pixel)[map.first + plane - Index(pixel.sample) * map.channels]);
}

// A block takes 32 channels of a sample, and its warps share the pixels.
template <class T>
LIT_SHIFT_KERNEL means_kernel(const Map<T> map, const Divisor tiles, float* means) {
  constexpr int kInFlight = 8;
  start_next_kernel();
  const int sample = tiles.into(blockIdx.x), warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int channel = (blockIdx.x - sample * tiles.value) * kWarp + lane;
  const T* column = map.at({sample, 0}) + map.first + min(channel, map.channels - 1);
  wait_for_previous_kernel();
  float sum = 0;
  for (int first = warp; first < map.pixels; first += kInFlight * kWarps) {
    T values[kInFlight];
    LIT_SHIFT_UNROLL for (int i = 0; i < kInFlight; ++i) {
      values[i] = column[Index(min(first + i * kWarps, map.pixels - 1)) * map.pitch];
    }
    float own = 0;
    LIT_SHIFT_UNROLL for (int i = 0; i < kInFlight; ++i) {
      own += first + i * kWarps < map.pixels ? widen(values[i]) : 0;
    }
    sum += own;
  }
  auto& parts = shared<float[kWarps][kWarp]>();
  parts[warp][lane] = sum;
  __syncthreads();
  if (warp || channel >= map.channels) return;
  LIT_SHIFT_UNROLL for (int other = 1; other < kWarps; ++other) sum += parts[other][lane];
  means[Index(sample) * map.channels + channel] = sum / map.pixels;
}

// A warp takes one class of one sample, and fetches its first weights before the means are ready.
LIT_SHIFT_KERNEL classifier_kernel(const float* means, int batch, int channels, const Ending ending, float* out) {
  constexpr int kInFlight = 24;
  const int sample = blockIdx.x % batch, lane = threadIdx.x % kWarp;
  const Index wanted = Index(blockIdx.x / batch) * kWarps + threadIdx.x / kWarp;
  const Index label = min(wanted, ending.classes - 1);
  const float *weights = ending.weight + label * channels, *x = means + Index(sample) * channels;
  float sum = ending.bias && !lane ? ending.bias[label] : 0;
  for (int done = 0; done < channels; done += kInFlight * kWarp) {
    float w[kInFlight], values[kInFlight];
    LIT_SHIFT_UNROLL for (int i = 0; i < kInFlight; ++i) {
      const int channel = done + i * kWarp + lane;
      w[i] = channel < channels ? weights[channel] : 0;
    }
    if (!done) wait_for_previous_kernel();
    LIT_SHIFT_UNROLL for (int i = 0; i < kInFlight; ++i) {
      const int channel = done + i * kWarp + lane;
      values[i] = channel < channels ? x[channel] : 0;
    }
    LIT_SHIFT_UNROLL for (int i = 0; i < kInFlight; ++i) sum += w[i] * values[i];
  }
  sum = across_lanes(sum);
  if (!lane && wanted == label) out[sample * ending.classes + label] = sum;
}

}  // namespace

template <class T>
void finish(const Layout& layout, const Ending& ending, T* workspace, float* means, float* out) {
  const Map<T> map(layout, layout.program.steps.back().target, workspace);
  const Index batch = layout.images.batch, tiles = ceil_div(map.channels, kWarp);
  if (!ending.averages)
    return launch<kEarly>(planes_kernel<T>, ceil_div(Index(map.rows) * map.channels, kThreads), 0, map, out);
  launch<kEarly>(means_kernel<T>, batch * tiles, kThreads * sizeof(float), map, Divisor(tiles),
                 ending.weight ? means : out);
  if (ending.weight)
    launch<kEarly>(classifier_kernel, batch * ceil_div(ending.classes, kWarps), 0, means, batch, map.channels,
                   ending, out);
}

#define LIT_SHIFT_INSTANTIATE(T) template void finish(const Layout&, const Ending&, T*, float*, float*);
LIT_SHIFT_EACH_TYPE(LIT_SHIFT_INSTANTIATE)

}  // namespace lit_shift::cuda::network
