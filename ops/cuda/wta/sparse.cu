// out[b][a] = x[b] . weight[active[b][a]] + bias[active[b][a]], its gradients, and SGD on it.
//
// A warp reads a weight row along its lanes. For the weight's gradient the pairs come sorted by
// class, and the warp at a class's first pair adds up all of them, so no atomics are needed.
#include "../launch.cuh"
#include "kernels.h"

namespace lit_shift::cuda {
namespace {

LIT_SHIFT_DEVICE bool in_range(const Pairs& s, Index label) { return 0 <= label && label < s.classes; }

template <class T>
LIT_SHIFT_KERNEL linear_kernel(const Pairs s, const float* x, const T* weight, const T* bias,
                               float* out) {
  const Index pair = thread_index() / kWarp;
  if (pair >= s.size()) return;
  const Index label = s.active[pair];
  float sum = NAN;
  if (in_range(s, label)) {
    x += pair / s.count * s.width, weight += label * s.width, sum = 0;
    _Pragma("unroll 8") for (Index i = threadIdx.x % kWarp; i < s.width; i += kWarp) {
      sum += x[i] * widen(weight[i]);
    }
    sum = across_lanes(sum) + (bias ? widen(bias[label]) : 0);
  }
  if (threadIdx.x % kWarp == 0) out[pair] = sum;
}

// A thread for each element of dx.
template <class T>
LIT_SHIFT_KERNEL input_grad_kernel(const Pairs s, const float* grad, const T* weight, float* dx) {
  const Index index = thread_index(), first = index / s.width * s.count, i = index % s.width;
  if (index >= s.batch * s.width) return;
  float sum = 0;
  _Pragma("unroll 8") for (Index pair = first; pair < first + s.count; ++pair) {
    const Index label = s.active[pair];
    sum += in_range(s, label) ? grad[pair] * widen(weight[label * s.width + i]) : NAN;
  }
  dx[index] = sum;
}

constexpr int kColumns = 8;

// Gives each touched row's gradient to `use`: as `columns(at, left, sums)` for a lane's share
// of each stretch of the row, and then `row(label)` from all lanes.
template <class Use>
LIT_SHIFT_KERNEL rows_kernel(const Pairs s, const float* grad, const float* x, Use use) {
  const Index begin = thread_index() / kWarp;
  const auto pair_at = [&](Index i) { return min(max(s.by_class[i], Index{0}), s.size() - 1); };
  if (begin >= s.size()) return;
  const Index label = s.active[pair_at(begin)];
  if (!in_range(s, label) || (begin && s.active[pair_at(begin - 1)] == label)) return;
  Index end = begin;
  bool touched = false;
  for (; end < s.size() && s.active[pair_at(end)] == label; ++end) touched |= grad[pair_at(end)] != 0;
  if (!touched) return;

  for (Index first = threadIdx.x % kWarp; first < s.width; first += kColumns * kWarp) {
    float sums[kColumns] = {};
    for (Index i = begin; i < end; ++i) {
      const Index pair = pair_at(i);
      const float factor = grad[pair], *row = x + pair / s.count * s.width;
      LIT_SHIFT_UNROLL for (int j = 0; j < kColumns; ++j) {
        if (factor != 0 && first + j * kWarp < s.width) sums[j] += factor * row[first + j * kWarp];
      }
    }
    use.columns(label * s.width + first, s.width - first, sums);
  }
  use.row(label);
}

// In `columns`, sums[j] belongs to the weight's element at + j*kWarp, if j*kWarp < left.
template <class T>
struct Write {
  T* dw;

  LIT_SHIFT_DEVICE void columns(Index at, Index left, const float (&sums)[kColumns]) const {
    LIT_SHIFT_UNROLL for (int j = 0; j < kColumns; ++j) {
      if (j * kWarp < left) dw[at + j * kWarp] = narrow<T>(sums[j]);
    }
  }
  LIT_SHIFT_DEVICE void row(Index) const {}
};

struct Square {
  float* norms;
  float sum = 0;

  LIT_SHIFT_DEVICE void columns(Index, Index, const float (&sums)[kColumns]) {
    LIT_SHIFT_UNROLL for (int j = 0; j < kColumns; ++j) sum += sums[j] * sums[j];
  }
  LIT_SHIFT_DEVICE void row(Index label) const {
    const float total = across_lanes(sum);
    if (threadIdx.x % kWarp == 0) norms[label] = total;
  }
};

template <class T>
struct Descend {
  Descent rule;
  T *weight, *momentum;
  bool* dirty;

  LIT_SHIFT_DEVICE void columns(Index at, Index left, const float (&sums)[kColumns]) const {
    // All loads come before the first store, which might alias them.
    float w[kColumns], m[kColumns];
    LIT_SHIFT_UNROLL for (int j = 0; j < kColumns; ++j) {
      w[j] = j * kWarp < left ? widen(weight[at + j * kWarp]) : 0;
      m[j] = j * kWarp < left && momentum ? widen(momentum[at + j * kWarp]) : 0;
    }
    LIT_SHIFT_UNROLL for (int j = 0; j < kColumns; ++j) {
      if (j * kWarp >= left) break;
      float step = sums[j] + rule.decay * w[j];
      if (momentum) {
        const float velocity = rule.momentum * m[j] + step;
        momentum[at + j * kWarp] = narrow<T>(velocity);
        step = rule.nesterov ? step + rule.momentum * velocity : velocity;
      }
      weight[at + j * kWarp] = narrow<T>(w[j] - rule.rate * step);
    }
  }
  LIT_SHIFT_DEVICE void row(Index label) const {
    if (threadIdx.x % kWarp == 0) dirty[label] = true;
  }
};

template <class Use>
void each_row(const Pairs& s, const float* grad, const float* x, Use use) {
  if (!s.by_class && s.size()) throw std::runtime_error("the pairs' order by class is missing");
  launch(rows_kernel<Use>, ceil_div(s.size(), kWarps), 0, s, grad, x, use);
}

}  // namespace

template <class T>
void sparse_linear(const Pairs& s, const float* x, const T* weight, const T* bias, float* out) {
  launch(linear_kernel<T>, ceil_div(s.size(), kWarps), 0, s, x, weight, bias, out);
}

template <class T>
void sparse_input_grad(const Pairs& s, const float* grad, const T* weight, float* dx) {
  launch(input_grad_kernel<T>, ceil_div(s.batch * s.width, kThreads), 0, s, grad, weight, dx);
}

template <class T>
void sparse_weight_grad(const Pairs& s, const float* grad, const float* x, T* dw) {
  zero(dw, s.classes * s.width);
  each_row(s, grad, x, Write<T>{dw});
}

void sparse_weight_norms(const Pairs& s, const float* grad, const float* x, float* norms) {
  zero(norms, s.classes);
  each_row(s, grad, x, Square{norms});
}

template <class T>
void sparse_sgd(const Pairs& s, const float* grad, const float* x, Descent rule, T* weight,
                T* momentum, bool* dirty) {
  each_row(s, grad, x, Descend<T>{rule, weight, momentum, dirty});
}

#define INSTANTIATE(T)                                                                 \
  template void sparse_linear(const Pairs&, const float*, const T*, const T*, float*); \
  template void sparse_input_grad(const Pairs&, const float*, const T*, float*);       \
  template void sparse_weight_grad(const Pairs&, const float*, const float*, T*);      \
  template void sparse_sgd(const Pairs&, const float*, const float*, Descent, T*, T*, bool*);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)

}  // namespace lit_shift::cuda
