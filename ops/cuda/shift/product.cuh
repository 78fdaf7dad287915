// A grouped 1x1 convolution in one launch: y[g*rows + m][n] = sum_k weight(g, m, k) *
// source[g*depth + k][n], where n runs over the batch's pixels.
//
// A block computes 64 rows x 128 columns. Each thread keeps to one column, so it finds its sample
// and pixel once, and both its loads and its stores coalesce. The next 16 steps' loads are in flight
// while the tile multiplies. The result passes through shared memory to a sink, which is the
// epilogue: `at(sample, pixel)` gives a function that takes each (row, value).
#pragma once

#include "sources.cuh"
#include "tile.cuh"

namespace lit_shift::cuda {

constexpr int kProductRows = 64, kProductColumns = 128, kProductDepth = 16;

// The sum of a channel's values in one tile, and of their squared distances from the tile's mean.
struct __align__(8) Moments {
  float sum, spread;
};

struct Product {
  const float* weight;
  int groups, rows, depth;
  bool transposed;  // weight is [groups, depth, rows], and otherwise [groups, rows, depth]
  Columns columns;
  Moments* moments = nullptr;  // if wanted: [groups * rows, column_tiles]

  constexpr Index column_tiles() const { return ceil_div(columns.count(), kProductColumns); }
  constexpr int row_tiles() const { return ceil_div(rows, kProductRows); }
  constexpr Index tiles() const { return column_tiles() * groups * row_tiles(); }
  constexpr Index at(int group, int m, int k) const {
    return Index(group) * rows * depth + (transposed ? Index(k) * rows + m : Index(m) * depth + k);
  }
};

// Sinks may have work of their own, for blocks that follow the tiles' in the same launch.
struct TilesOnly {
  Index extra_threads() const { return 0; }
  template <class Source>
  LIT_SHIFT_DEVICE void extra(Index, const Product&, const Source&) const {}
};

template <class T>
using ProductTile = Tile<T, kProductRows, kProductColumns, kProductDepth, false>;

// Four threads take a row, every fourth column each.
template <class T>
LIT_SHIFT_DEVICE void measure(const typename ProductTile<T>::Memory& memory, int rows, int columns,
                              Moments* first_row, Index pitch) {
  const int row = threadIdx.x / 4, end = row < rows ? columns : 0;
  float sum = 0, spread = 0;
  for (int n = threadIdx.x % 4; n < end; n += 4) sum += widen(narrow<T>(memory.c[row][n]));
  sum = across_lanes<4>(sum);
  const float mean = sum / columns;
  for (int n = threadIdx.x % 4; n < end; n += 4) {
    const float distance = widen(narrow<T>(memory.c[row][n])) - mean;
    spread += distance * distance;
  }
  spread = across_lanes<4>(spread);
  if (row < rows && threadIdx.x % 4 == 0) first_row[row * pitch] = {sum, spread};
}

template <class T, class Source, class Sink>
LIT_SHIFT_KERNEL product_kernel(const Product job, const Source source, const Sink sink) {
  if (blockIdx.x >= job.tiles()) return sink.extra(thread_index() - job.tiles() * kThreads, job, source);
  auto& memory = shared<typename ProductTile<T>::Memory>();
  // Blocks that read the same columns are neighbours, and so find them in L2.
  const unsigned row_tiles = job.row_tiles();
  const int first_row = blockIdx.x % row_tiles * kProductRows;
  const int group = blockIdx.x / row_tiles % job.groups;
  const Index column_tile = blockIdx.x / row_tiles / job.groups;
  const int rows = min(job.rows - first_row, kProductRows);
  const int columns = min(job.columns.count() - column_tile * kProductColumns, Index{kProductColumns});

  constexpr int kShare = kThreads / kProductColumns, kLoads = kProductDepth / kShare;
  const int n = threadIdx.x % kProductColumns, share = threadIdx.x / kProductColumns;
  const auto place = job.columns[column_tile * kProductColumns + n];
  const auto column = source.at(place.sample, place.pixel);
  float loaded[kLoads];
  const auto load = [&](int first) {
    LIT_SHIFT_UNROLL for (int i = 0; i < kLoads; ++i) {
      const int k = first + i * kShare + share;
      loaded[i] = k < job.depth ? column(group * job.depth + k) : 0;
    }
  };

  ProductTile<T> tile;
  load(0);
  for (int first = 0; first < job.depth; first += kProductDepth) {
    const int depth = min(job.depth - first, kProductDepth);
    LIT_SHIFT_UNROLL for (int i = 0; i < kLoads; ++i) {
      memory.in.b[i * kShare + share][n] = narrow<T>(loaded[i]);
    }
    LIT_SHIFT_UNROLL for (int i = threadIdx.x; i < kProductRows * kProductDepth; i += kThreads) {
      const int m = job.transposed ? i % kProductRows : i / kProductDepth;
      const int k = job.transposed ? i / kProductRows : i % kProductDepth;
      const bool inside = m < rows && k < depth;
      memory.in.a[m][k] = narrow<T>(inside ? job.weight[job.at(group, first_row + m, first + k)] : 0);
    }
    __syncthreads();
    load(first + kProductDepth);
    tile.add(memory, rows, kProductColumns, depth);
    __syncthreads();
  }
  tile.store(memory, rows);
  __syncthreads();

  const int first_channel = group * job.rows + first_row;
  if (n < columns) {
    const auto write = sink.at(place.sample, place.pixel);
    for (int m = share; m < rows; m += kShare) write(first_channel + m, memory.c[m][n]);
  }
  if (job.moments) {
    const Index pitch = job.column_tiles();
    measure<T>(memory, rows, columns, job.moments + first_channel * pitch + column_tile, pitch);
  }
}

template <class T, class Source, class Sink>
void multiply(const Product& job, const Source& source, const Sink& sink) {
  launch(product_kernel<T, Source, Sink>, job.tiles() + ceil_div(sink.extra_threads(), kThreads),
         sizeof(typename ProductTile<T>::Memory), job, source, sink);
}

// Stores into channels of a dense map, after adding `bias` if there is one.
template <class T>
struct Store : TilesOnly {
  T* data;
  int sample_length, pixels;
  const float* bias = nullptr;

  LIT_SHIFT_DEVICE auto at(Index sample, int pixel) const {
    T* column = data + sample * sample_length + pixel;
    return [column, pitch = pixels, bias = bias](int row, float y) {
      column[row * pitch] = narrow<T>(bias ? y + bias[row] : y);
    };
  }
};

}  // namespace lit_shift::cuda
