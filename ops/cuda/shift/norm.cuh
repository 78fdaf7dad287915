// Batch-norm around the tiled kernels. A product's epilogue leaves each tile's moments, and a block
// for each channel joins them in float64. The norm itself is then applied by whoever reads the map.
#pragma once

#include "product.cuh"

namespace lit_shift::cuda {

LIT_SHIFT_DEVICE float inverse_deviation(const Norm& norm, float variance) {
  return 1 / sqrt(variance + norm.eps);
}

// With `moments`, writes the statistics first.
static LIT_SHIFT_KERNEL affine_kernel(const Norm norm, const Moments* moments, Index count,
                                      Affine* affine) {
  const int c = blockIdx.x;
  if (moments) {
    const Index tiles = ceil_div(count, kProductColumns);
    moments += c * tiles;
    double sum = 0, spread = 0;
    for (Index t = threadIdx.x; t < tiles; t += kThreads) sum += moments[t].sum;
    const double mean = across_block(sum) / count;
    for (Index t = threadIdx.x; t < tiles; t += kThreads) {
      const double size = min(count - t * kProductColumns, Index{kProductColumns});
      const double excess = moments[t].sum - size * mean;
      spread += moments[t].spread + excess * excess / size;
    }
    spread = across_block(spread);
    if (threadIdx.x == 0) norm.stats[c] = mean, norm.stats[norm.channels + c] = spread / count;
  }
  if (threadIdx.x == 0) {
    const float scale = norm.gamma[c] * inverse_deviation(norm, norm.stats[norm.channels + c]);
    affine[c] = {scale, fmaf(-norm.stats[c], scale, norm.beta[c])};
  }
}

// The norm with the statistics that it has.
inline Scratch<Affine> affine_of(const Norm& norm) {
  const Scratch<Affine> affine(norm.channels);
  launch(affine_kernel, norm.channels, 0, norm, nullptr, 0, affine.at());
  return affine;
}

// Calls convolve(moments), with null unless the norm measures, and returns the norm.
template <class Convolve>
Scratch<Affine> normalised(const Norm& norm, Columns columns, Convolve convolve) {
  const Index tiles = norm.measure ? ceil_div(columns.count(), kProductColumns) : 0;
  const Scratch<Moments> room(norm.channels * tiles);
  const Scratch<Affine> affine(norm.channels);
  Moments* moments = tiles ? room.at() : nullptr;
  convolve(moments);
  launch(affine_kernel, norm.channels, kReduceBytes, norm, moments, columns.count(), affine.at());
  return affine;
}

// Of dy, and of dy*(x - mean).
struct __align__(8) GradSums {
  float plain, centred;
};

constexpr Index kSumSpan = 16 * kThreads;

template <class Source>
LIT_SHIFT_KERNEL grad_sums_kernel(const Source source, const float* means, const Columns columns,
                                  unsigned parts, GradSums* sums) {
  const int c = blockIdx.x / parts;
  const float mean = means[c];
  float plain = 0, centred = 0;
  _Pragma("unroll 4") for (int i = threadIdx.x; i < kSumSpan; i += kThreads) {
    const Index column = blockIdx.x % parts * kSumSpan + i;
    if (column >= columns.count()) continue;
    const auto place = columns[column];
    const Arriving a = source.at(place.sample, place.pixel)(c);
    plain += a.dy, centred += a.dy * (a.x - mean);
  }
  plain = across_block(plain), centred = across_block(centred);
  if (threadIdx.x == 0) sums[blockIdx.x] = {plain, centred};
}

// A warp for each channel.
static LIT_SHIFT_KERNEL backward_kernel(const Norm norm, const GradSums* sums, Index parts,
                                        Index count, const LayerGrads grads, Backward* backward) {
  const Index c = thread_index() / kWarp;
  if (c >= norm.channels) return;
  double plain = 0, centred = 0;
  for (Index part = threadIdx.x % kWarp; part < parts; part += kWarp)
    plain += sums[c * parts + part].plain, centred += sums[c * parts + part].centred;
  plain = across_lanes(plain), centred = across_lanes(centred);
  if (threadIdx.x % kWarp) return;
  const double inverse = inverse_deviation(norm, norm.stats[norm.channels + c]);
  const double slope = norm.gamma[c] * inverse, share = norm.measure ? -slope / count : 0;
  grads.beta[c] = plain, grads.gamma[c] = centred * inverse;
  backward[c] = {float(slope), norm.measure ? float(share * centred * inverse * inverse) : 0,
                 norm.stats[c], norm.measure ? float(share * plain) : 0};
}

// Writes the gradients of gamma and beta, from a source of `Arriving`, and returns the rest.
template <class Source>
Scratch<Backward> backward_of(const Norm& norm, const Source& source, Columns columns,
                              LayerGrads grads) {
  const Index parts = ceil_div(columns.count(), kSumSpan);
  const Scratch<GradSums> sums(norm.channels * parts);
  const Scratch<Backward> backward(norm.channels);
  launch(grad_sums_kernel<Source>, norm.channels * parts, kReduceBytes, source, norm.stats, columns,
         parts, sums.at());
  launch(backward_kernel, ceil_div(norm.channels, kWarps), 0, norm, sums.at(), parts,
         columns.count(), grads, backward.at());
  return backward;
}

// out[sample][c][pixel] = source, for `channels` channels. A thread takes eight of one column.
template <class T, class Source>
LIT_SHIFT_KERNEL write_kernel(const Source source, const Columns columns, int channels, T* out) {
  const unsigned bands = ceil_div(channels, 8);
  const Index index = Index(blockIdx.x / bands) * kThreads + threadIdx.x;
  if (index >= columns.count()) return;
  const auto place = columns[index];
  const auto column = source.at(place.sample, place.pixel);
  const int first = blockIdx.x % bands * 8;
  float values[8];
  LIT_SHIFT_UNROLL for (int i = 0; i < 8; ++i) values[i] = first + i < channels ? column(first + i) : 0;
  out += (place.sample * channels + first) * columns.pixels + place.pixel;
  LIT_SHIFT_UNROLL for (int i = 0; i < 8; ++i) {
    if (first + i < channels) out[i * columns.pixels] = narrow<T>(values[i]);
  }
}

template <class T, class Source>
void write(const Source& source, Columns columns, Index channels, T* out) {
  launch(write_kernel<T, Source>, ceil_div(columns.count(), kThreads) * ceil_div(channels, 8), 0,
         source, columns, channels, out);
}

template <class T>
Rows<T> rows_of(const T* data, Index channels, Columns columns) {
  return {data, int(channels * columns.pixels), columns.pixels};
}

template <class T>
Store<T> store_in(T* data, Index channels, Columns columns) {
  return {{}, data, int(channels * columns.pixels), columns.pixels};
}

}  // namespace lit_shift::cuda
