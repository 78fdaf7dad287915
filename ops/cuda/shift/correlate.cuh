// A grouped 1x1 convolution's weight gradient: dw[g][i][j] = sum_n a[g*rows + i][n] *
// b[g*depth + j][n], where n runs over the batch's pixels.
//
// The result is small and the sum is long, so each 64 x 64 tile is split over many blocks by
// columns. Their parts are added in order by a second, tiny launch; atomics would not repeat.
#pragma once

#include "sources.cuh"
#include "tile.cuh"

namespace lit_shift::cuda {

constexpr int kSide = 64, kStep = 64;

struct Correlation {
  int groups, rows, depth;
  Columns columns;

  constexpr Index size() const { return Index(groups) * rows * depth; }
  constexpr Index tiles() const { return groups * ceil_div(rows, kSide) * ceil_div(depth, kSide); }
};

template <class T>
using CorrelationTile = Tile<T, kSide, kSide, kStep, true>;

template <class T, class A, class B>
LIT_SHIFT_KERNEL correlate_kernel(const Correlation job, const A a, const B b, Index span,
                                  float* parts) {
  auto& memory = shared<typename CorrelationTile<T>::Memory>();
  const unsigned across = ceil_div(job.depth, kSide), down = ceil_div(job.rows, kSide);
  const int first_j = blockIdx.x % across * kSide, first_i = blockIdx.x / across % down * kSide;
  const int group = blockIdx.x / across / down % job.groups;
  const Index part = blockIdx.x / across / down / job.groups;
  const int rows = min(job.rows - first_i, kSide), columns = min(job.depth - first_j, kSide);

  constexpr int kShare = kThreads / kStep;
  const int n = threadIdx.x % kStep, share = threadIdx.x / kStep;
  const Index end = min((part + 1) * span, job.columns.count());
  CorrelationTile<T> tile;
  for (Index first = part * span; first < end; first += kStep) {
    const auto place = job.columns[first + n];
    const auto stage = [&](const auto& source, int first_row, int count, auto& into) {
      const auto column = source.at(place.sample, place.pixel);
      // Eight loads in flight are as many as fit in registers. Rows never staged are never stored.
      _Pragma("unroll 1") for (int top = share; top - share < count; top += 8 * kShare) {
        float loaded[8];
        LIT_SHIFT_UNROLL for (int i = 0; i < 8; ++i) {
          const int row = top + i * kShare;
          loaded[i] = row < count && first + n < end ? column(first_row + row) : 0;
        }
        LIT_SHIFT_UNROLL for (int i = 0; i < 8; ++i) into[top + i * kShare][n] = narrow<T>(loaded[i]);
      }
    };
    stage(a, group * job.rows + first_i, rows, memory.in.a);
    stage(b, group * job.depth + first_j, columns, memory.in.b);
    __syncthreads();
    tile.add(memory, rows, columns, kStep);
    __syncthreads();
  }
  tile.store(memory, rows);
  __syncthreads();

  float* out = parts + part * job.size() + (Index(group) * job.rows + first_i) * job.depth + first_j;
  if (n < columns)
    for (int i = share; i < rows; i += kShare) out[Index(i) * job.depth + n] = memory.c[i][n];
}

// Eight lanes share each sum.
static LIT_SHIFT_KERNEL add_parts_kernel(const float* parts, Index count, Index size, float* out) {
  const Index i = thread_index() / 8;
  float sum = 0;
  for (Index part = threadIdx.x % 8; part < count && i < size; part += 8) sum += parts[part * size + i];
  sum = across_lanes<8>(sum);
  if (i < size && threadIdx.x % 8 == 0) out[i] = sum;
}

template <class T, class A, class B>
void correlate(const Correlation& job, const A& a, const B& b, float* dw) {
  // Enough blocks to fill any GPU. The split depends on the shapes alone, and so does the rounding.
  constexpr Index kBlocks = 1024, kLeastSteps = 4;
  const Index steps = ceil_div(job.columns.count(), kStep);
  const Index span = kStep * std::max(ceil_div(steps, ceil_div(kBlocks, job.tiles())), kLeastSteps);
  const Index count = ceil_div(job.columns.count(), span);
  const Scratch<float> parts(count * job.size());
  launch(correlate_kernel<T, A, B>, count * job.tiles(), sizeof(typename CorrelationTile<T>::Memory),
         job, a, b, span, parts.at());
  launch(add_parts_kernel, ceil_div(8 * job.size(), kThreads), 0, parts.at(), count, job.size(), dw);
}

}  // namespace lit_shift::cuda
