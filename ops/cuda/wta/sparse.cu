// The logits of the active classes, and their input's gradient:
//   out[b][a] = x[b] . weight[active[b][a]] + bias[active[b][a]]
//   dx[b] = sum over a of grad[b][a] * weight[active[b][a]]
//
// All is row-major. Both are bound by reading each pair's weight row, so a warp reads a row along its lanes,
// coalesced: for the logits a warp takes a pair, and for dx a block takes some columns of one sample.
#include "kernels.h"
#include "rows.cuh"

namespace lit_shift::cuda {
namespace {

// A warp for each pair.
template <class T, int kCount>
LIT_SHIFT_KERNEL linear_kernel(const ActivePairs s, const float* x, const T* weight, const T* bias,
                               float* out) {
  using Row = RowFragment<kCount>;
  const Index pair = thread_index() / kWarp;
  if (pair >= s.size()) return;
  const Index label = s.active[pair];
  float sum = NAN;
  if (s.in_range(label)) {
    const float offset = bias ? to_float(bias[label]) : 0;
    x += pair / s.num_active * s.width, weight += label * s.width, sum = 0;
    _Pragma("unroll 1") for (Index first = 0; first < s.width; first += Row::kColumns) {
      const int left = Row::left(s.width, first);
      sum += Row::of(weight + first, left).dot(Row::of(x + first, left));
    }
    sum = warp_reduce(sum) + offset;
  }
  if (threadIdx.x % kWarp == 0) out[pair] = sum;
}

// A block takes kWarp * kCount columns of a sample, and its warps share out the pairs.
template <class T, int kCount>
LIT_SHIFT_KERNEL input_grad_kernel(const ActivePairs s, const float* grad, const T* weight, float* dx) {
  constexpr int kColumns = kWarp * kCount, kRows = 8;
  const unsigned stretches = ceil_div(s.width, kColumns), warp = threadIdx.x / kWarp;
  const Index sample = blockIdx.x / stretches, first = Index(blockIdx.x % stretches) * kColumns;
  const Index column = min(first + threadIdx.x % kWarp * kCount, s.width - kCount);
  const Index* active = s.active + sample * s.num_active;
  grad += sample * s.num_active;
  float sums[kCount] = {};
  for (Index start = warp * kRows; start < s.num_active; start += kWarps * kRows) {
    // Without a branch among them, all loads are under way at once.
    float factors[kRows], rows[kRows][kCount];
    LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) {
      const Index a = min(start + r, s.num_active - 1), label = active[a];
      factors[r] = s.in_range(label) ? grad[a] : NAN;
      load<kCount>(rows[r], weight + (s.in_range(label) ? label : 0) * s.width + column);
    }
    LIT_SHIFT_UNROLL for (int r = 0; r < kRows; ++r) {
      LIT_SHIFT_UNROLL for (int i = 0; i < kCount; ++i) {
        sums[i] = start + r < s.num_active ? sums[i] + factors[r] * rows[r][i] : sums[i];
      }
    }
  }
  auto& parts = shared<float[kWarps][kColumns]>();
  LIT_SHIFT_UNROLL for (int i = 0; i < kCount; ++i) {
    parts[warp][threadIdx.x % kWarp * kCount + i] = sums[i];
  }
  __syncthreads();
  if (threadIdx.x >= kColumns || first + threadIdx.x >= s.width) return;
  float sum = 0;
  LIT_SHIFT_UNROLL for (int part = 0; part < kWarps; ++part) sum += parts[part][threadIdx.x];
  dx[sample * s.width + first + threadIdx.x] = sum;
}

}  // namespace

template <class T>
void sparse_linear(const ActivePairs& s, const float* x, const T* weight, const T* bias, float* out) {
  by_alignment<T>(s.width, {x, weight}, [&](auto n) {
    launch(linear_kernel<T, n.value>, ceil_div(s.size(), kWarps), 0, s, x, weight, bias, out);
  });
}

template <class T>
void sparse_input_grad(const ActivePairs& s, const float* grad, const T* weight, float* dx) {
  if (s.classes == 0 && s.size()) fail("the weight has no rows");
  by_alignment<T>(s.width, {weight}, [&](auto n) {
    launch(input_grad_kernel<T, n.value>, s.batch * ceil_div(s.width, kWarp * n.value),
           kThreads * n.value * sizeof(float), s, grad, weight, dx);
  });
}

#define INSTANTIATE(T)                                                                       \
  template void sparse_linear(const ActivePairs&, const float*, const T*, const T*, float*); \
  template void sparse_input_grad(const ActivePairs&, const float*, const T*, float*);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)
#undef INSTANTIATE

}  // namespace lit_shift::cuda
