// The weight's gradient,  dw[n] = sum of grad[b][a] * x[b] where active[b][a] == n,  and its uses:
// it is stored, or squared, or becomes a step of SGD or AdamW. All matrices are row-major.
//
// The pairs come sorted by class, and the warp at a class's first pair adds up its row, so no atomics
// are needed. To keep a popular class from holding up the rest, sums are made ahead in a tree: where
// 32 aligned addends of one level share their class, their sum is an addend of the next. A warp then
// reads at most 63 rows of each level, whatever the labels.
#include "kernels.h"
#include "rows.cuh"

namespace lit_shift::cuda {
namespace {

// `factor` times a row: of x on the lowest level, and of the tree's sums above it. With a factor of
// zero the row is not read, and does not count as touching its class.
struct __align__(16) Addend {
  Index label;  // -1 for none
  unsigned row;
  float factor;
};

// The levels lie one after another, each 1/32 as long as the one below, rounded down.
struct Tree {
  Index pairs, width;
  const float* x;
  Addend* addends;
  float* sums;  // a row for each addend above the lowest level
};

LIT_SHIFT_DEVICE unsigned lane() { return threadIdx.x % kWarp; }

// Adds the addends that the first `count` lanes hold, in their order. Returns whether any counted.
// The loads of kRows rows overlap.
template <int kRows, int kCount>
LIT_SHIFT_DEVICE bool add_up(RowFragment<kCount>& sum, const Addend& own, int count, const float* rows,
                             Index width, int left) {
  const unsigned counted = __ballot_sync(0xffffffff, int(lane()) < count && own.factor != 0);
  for (unsigned rest = counted; rest;) {
    float factors[kRows];
    RowFragment<kCount> loaded[kRows];
    LIT_SHIFT_UNROLL for (int i = 0; i < kRows; ++i) {
      const int from = rest ? __ffs(rest) - 1 : 0;
      const float factor = __shfl_sync(0xffffffff, own.factor, from);
      const unsigned row = __shfl_sync(0xffffffff, own.row, from);
      loaded[i] = RowFragment<kCount>::of(rows + row * width, rest ? left : 0);
      factors[i] = rest ? factor : 0, rest &= rest - 1;
    }
    LIT_SHIFT_UNROLL for (int i = 0; i < kRows; ++i) sum.add(factors[i], loaded[i]);
  }
  return counted;
}

// A warp makes an addend from 32 of the level at `below`, which has `size`. It makes the lowest
// level's on the way.
template <int kCount>
LIT_SHIFT_KERNEL tree_kernel(const ActivePairs s, const float* grad, const Tree tree, Index below, Index size) {
  using Row = RowFragment<kCount>;
  const Index i = thread_index(), made = below + size + i / kWarp, row = made - tree.pairs;
  Addend own{-1, 0, 0};
  if (i < size && below) {
    own = tree.addends[below + i];
  } else if (i < size) {
    const Index pair = min(max(s.by_class[i], Index{0}), size - 1), label = s.active[pair];
    tree.addends[i] = own = {s.in_range(label) ? label : -1, unsigned(pair / s.num_active), grad[pair]};
  }
  if (i / kWarp >= size / kWarp) return;
  const Index label = __shfl_sync(0xffffffff, own.label, 0);
  const bool alike = !__any_sync(0xffffffff, own.label != label) && label >= 0;
  bool counted = false;
  for (Index first = 0; alike && first < s.width; first += Row::kColumns) {
    Row sum;
    const int left = Row::left(s.width, first);
    counted = add_up<4>(sum, own, kWarp, (below ? tree.sums : tree.x) + first, s.width, left);
    sum.write(tree.sums + row * s.width + first, left);
  }
  if (lane() == 0) tree.addends[made] = {alike ? label : -1, unsigned(row), float(counted)};
}

// Adds up the class whose pairs start at `at`. It climbs a level whenever the class goes on to a
// multiple of 32, and then comes down through what is left on each.
template <int kCount>
LIT_SHIFT_DEVICE bool add_class(RowFragment<kCount>& sum, const Tree& tree, Index label, Index at,
                                Index first, int left) {
  Index start = 0;
  bool counted = false, climbs = true;
  for (int shift = 0;;) {
    const Index size = tree.pairs >> shift;
    const bool reads = at + lane() < size && at % kWarp + lane() < kWarp;
    const Addend own = reads ? tree.addends[start + at + lane()] : Addend{-1, 0, 0};
    const unsigned others = __ballot_sync(0xffffffff, own.label != label);
    const int taken = others ? __ffs(others) - 1 : kWarp;
    counted |= add_up<1>(sum, own, taken, (shift ? tree.sums : tree.x) + first, tree.width, left);
    at += taken, climbs &= at % kWarp == 0 && taken;
    if (climbs) start += size, shift += 5, at /= kWarp;
    else if (shift) shift -= 5, start -= tree.pairs >> shift, at *= kWarp;
    else return counted;
  }
}

// One warp gives a touched row's gradient to `consumer`: it calls `start(label)`; then
// `consume(at, left, sum)` for each fragment of the row, which starts at the weight's element `at`;
// and then `finish(label)`.
template <int kCount, class Consumer>
LIT_SHIFT_KERNEL rows_kernel(const Tree tree, Consumer consumer) {
  using Row = RowFragment<kCount>;
  const Index begin = thread_index() / kWarp;
  if (begin >= tree.pairs) return;
  const Index label = tree.addends[begin].label, before = tree.addends[max(begin - 1, Index{0})].label;
  if (label < 0 || (begin && before == label)) return;
  for (Index first = 0; first < tree.width; first += Row::kColumns) {
    Row sum;
    const int left = Row::left(tree.width, first);
    if (!add_class(sum, tree, label, begin, first, left)) return;
    if (first == 0) consumer.start(label);
    consumer.consume(label * tree.width + first, left, sum);
  }
  consumer.finish(label);
}

template <class T>
struct StoreRow {
  T* dw;

  LIT_SHIFT_DEVICE void start(Index) const {}
  template <class Row>
  LIT_SHIFT_DEVICE void consume(Index at, int left, const Row& sum) const { sum.write(dw + at, left); }
  LIT_SHIFT_DEVICE void finish(Index) const {}
};

struct SquaredNorm {
  float* norms;
  float squares = 0;

  LIT_SHIFT_DEVICE void start(Index) const {}
  template <class Row>
  LIT_SHIFT_DEVICE void consume(Index, int left, const Row& sum) {
    LIT_SHIFT_UNROLL for (int i = 0; i < Row::kValues; ++i) {
      squares += Row::column(i / (Row::kValues / Row::kLoads)) < left ? sum.values[i] * sum.values[i] : 0;
    }
  }
  LIT_SHIFT_DEVICE void finish(Index label) const {
    const float total = warp_reduce(squares);
    if (lane() == 0) norms[label] = total;
  }
};

template <class T>
struct SgdStep {
  SgdOptions options;
  T *weight, *momentum_buffer;
  bool* dirty;
  SgdDrift d = {};

  LIT_SHIFT_DEVICE void start(Index label) { d = options.drift(label); }
  template <class Row>
  LIT_SHIFT_DEVICE void consume(Index at, int left, const Row& sum) const {
    Row w = Row::of(weight + at, left), m = momentum_buffer ? Row::of(momentum_buffer + at, left) : Row{};
    LIT_SHIFT_UNROLL for (int i = 0; i < Row::kValues; ++i) {
      const float old = w.values[i], old_velocity = m.values[i];
      w.values[i] += d.ww * old + d.wm * old_velocity, m.values[i] += d.mw * old + d.mm * old_velocity;
      const float step = sum.values[i] + options.weight_decay * w.values[i];
      const float velocity = m.values[i] = options.momentum * m.values[i] + step;
      w.values[i] -= options.lr * (options.nesterov && momentum_buffer ? step + options.momentum * velocity : velocity);
    }
    w.write(weight + at, left);
    if (momentum_buffer) m.write(momentum_buffer + at, left);
  }
  LIT_SHIFT_DEVICE void finish(Index label) const {
    __syncwarp();  // every lane has read the row's last step
    if (lane() == 0) options.last_steps[label] = *options.step, dirty[label] = true;
  }
};

template <class T>
struct AdamWStep {
  AdamWOptions options;
  T *weight, *exp_avg, *exp_avg_sq;
  bool* dirty;
  AdamWRow r = {};

  LIT_SHIFT_DEVICE void start(Index label) { r = options.row(options.last_steps[label]); }
  template <class Row>
  LIT_SHIFT_DEVICE void consume(Index at, int left, const Row& sum) const {
    Row w = Row::of(weight + at, left), m = Row::of(exp_avg + at, left), v = Row::of(exp_avg_sq + at, left);
    LIT_SHIFT_UNROLL for (int i = 0; i < Row::kValues; ++i) {
      float &value = w.values[i], &mean = m.values[i], &square = v.values[i];
      const float skipped_steps = r.skipped_lr * mean / (sqrtf(square) * r.skipped_correction2 + r.eps);
      value = r.decay_factor * value - (r.skipped_lr != 0 && square != 0 ? skipped_steps : 0);
      mean = r.beta1_power * mean + r.one_minus_beta1 * sum.values[i];
      square = r.beta2_power * square + r.one_minus_beta2 * sum.values[i] * sum.values[i];
      value -= r.step_size * mean / (sqrtf(square) * r.correction2 + r.eps);
    }
    w.write(weight + at, left), m.write(exp_avg + at, left), v.write(exp_avg_sq + at, left);
  }
  LIT_SHIFT_DEVICE void finish(Index label) const {
    __syncwarp();  // every lane has read the row's last step
    if (lane() == 0) options.last_steps[label] = *options.step, dirty[label] = true;
  }
};

// `consumer` touches the matrices `first`, `second` and `third`, of type T.
template <class T, class Consumer>
void each_row(const ActivePairs& s, const float* grad, const float* x, Consumer consumer, const T* first = nullptr,
              const T* second = nullptr, const T* third = nullptr) {
  if (s.size() == 0) return;
  if (!s.by_class) fail("the pairs' order by class is missing");
  const Index above = s.size() / (kWarp - 1);
  const Workspace<Addend> addends(s.size() + above);
  const Workspace<float> sums(above * s.width);
  const Tree tree{s.size(), s.width, x, addends.at(), sums.at()};
  by_alignment<float>(s.width, {x}, [&](auto n) {
    for (Index below = 0, size = s.size(); below == 0 || size >= kWarp; below += size, size /= kWarp)
      launch(tree_kernel<n.value>, ceil_div(size, kThreads), 0, s, grad, tree, below, size);
  });
  by_alignment<T>(s.width, {x, first, second, third}, [&](auto n) {
    launch(rows_kernel<n.value, Consumer>, ceil_div(s.size(), kWarps), 0, tree, consumer);
  });
}

}  // namespace

template <class T>
void sparse_weight_grad(const ActivePairs& s, const float* grad, const float* x, T* dw) {
  zero(dw, s.classes * s.width);
  each_row<T>(s, grad, x, StoreRow<T>{dw}, dw);
}

void sparse_weight_norms(const ActivePairs& s, const float* grad, const float* x, float* norms) {
  zero(norms, s.classes);
  each_row<float>(s, grad, x, SquaredNorm{norms});
}

template <class T>
void sparse_sgd(const ActivePairs& s, const float* grad, const float* x, SgdOptions options, T* weight,
                T* momentum_buffer, bool* dirty) {
  each_row<T>(s, grad, x, SgdStep<T>{options, weight, momentum_buffer, dirty}, weight, momentum_buffer);
}

template <class T>
void sparse_adamw(const ActivePairs& s, const float* grad, const float* x, AdamWOptions options, T* weight, T* exp_avg,
                  T* exp_avg_sq, bool* dirty) {
  each_row<T>(s, grad, x, AdamWStep<T>{options, weight, exp_avg, exp_avg_sq, dirty}, weight, exp_avg,
              exp_avg_sq);
}

#define INSTANTIATE(T)                                                                                 \
  template void sparse_weight_grad(const ActivePairs&, const float*, const float*, T*);                \
  template void sparse_sgd(const ActivePairs&, const float*, const float*, SgdOptions, T*, T*, bool*); \
  template void sparse_adamw(const ActivePairs&, const float*, const float*, AdamWOptions, T*, T*, T*, bool*);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)
#undef INSTANTIATE

}  // namespace lit_shift::cuda
