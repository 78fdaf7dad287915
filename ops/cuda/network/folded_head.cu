// From the last channels-last map to the float32 result: the map as NCHW; its means over the pixels; or
//   out[b][n] = bias[n] + weight[n] . means[b].
//
// At batch 1 these are bound by latency. So each spreads its work over many warps, and keeps many loads in
// flight: a block averages 32 channels of a sample, and a warp takes one class.
#include "kernels.h"
#include "map.cuh"

namespace lit_shift::cuda::network {
namespace {

template <class T>
LIT_SHIFT_KERNEL planes_kernel(const NhwcMap<T> map, float* out) {
  const Index plane = thread_index() / map.pixels;
  const Pixel pixel{int(plane / map.channels), int(thread_index() - plane * map.pixels)};
  wait_for_previous_kernel();
  if (thread_index() < Index(map.rows) * map.channels)
    out[thread_index()] = to_float(map.at(pixel)[map.first + plane - Index(pixel.sample) * map.channels]);
}

// A block takes 32 channels of a sample, and its warps share the pixels.
template <class T>
LIT_SHIFT_KERNEL means_kernel(const NhwcMap<T> map, const FastDivisor tiles, float* means) {
  constexpr int kInFlight = 8;
  start_next_kernel();
  const int sample = tiles.divide(blockIdx.x), warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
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
      own += first + i * kWarps < map.pixels ? to_float(values[i]) : 0;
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
LIT_SHIFT_KERNEL classifier_kernel(const float* means, int batch, int channels, const HeadArgs head, float* out) {
  constexpr int kInFlight = 24;
  const int sample = blockIdx.x % batch, lane = threadIdx.x % kWarp;
  const Index wanted = Index(blockIdx.x / batch) * kWarps + threadIdx.x / kWarp;
  const Index label = min(wanted, head.classes - 1);
  const float *weights = head.weight + label * channels, *x = means + Index(sample) * channels;
  float sum = head.bias && !lane ? head.bias[label] : 0;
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
  sum = warp_reduce(sum);
  if (!lane && wanted == label) out[sample * head.classes + label] = sum;
}

}  // namespace

template <class T>
void apply_head(const Layout& layout, const HeadArgs& head, T* workspace, float* means, float* out) {
  const NhwcMap<T> map(layout, layout.program.steps.back().target, workspace);
  const Index batch = layout.images.batch, tiles = ceil_div(map.channels, kWarp);
  if (!head.averages)
    return launch<kEarly>(planes_kernel<T>, ceil_div(Index(map.rows) * map.channels, kThreads), 0, map, out);
  launch<kEarly>(means_kernel<T>, batch * tiles, kThreads * sizeof(float), map, FastDivisor(tiles),
                 head.weight ? means : out);
  if (head.weight)
    launch<kEarly>(classifier_kernel, batch * ceil_div(head.classes, kWarps), 0, means, batch, map.channels,
                   head, out);
}

#define LIT_SHIFT_INSTANTIATE(T) template void apply_head(const Layout&, const HeadArgs&, T*, float*, float*);
LIT_SHIFT_EACH_TYPE(LIT_SHIFT_INSTANTIATE)

}  // namespace lit_shift::cuda::network
