// A block, forward and backward.
//
// The wide map between the convolutions is stored as the first one leaves it. The second one and its
// weight's gradient apply batch-norm, ReLU and both shifts as they load it, and batch-norm's backward
// pass undoes the shifts as it loads the gradient.
#include "conv.h"
#include "norm.h"

namespace lit_shift::cuda {
namespace {

// A block's maps and weights, as the kernels take them.
template <class T>
struct Parts {
  const BlockShape& s;
  Index before, after;  // the pixels of a plane
  Planes<T> x;
  Normed<T> middle, branch;

  explicit Parts(const BlockOf<T>& b)
      : s(b.shape), before(s.grid.pixels()), after(s.grid.out_pixels()), x(b.x, s.in, before),
        middle{b.first.norm, s.batch, {b.first.map, s.mid, before}},
        branch{b.second.norm, s.batch, {b.z, s.branch, after}, b.keep} {}

  // Of a map like the output.
  Planes<T> shortcut_of(const T* map) const { return {map, s.shortcut + s.branch, after}; }
  Planes<T> branch_of(const T* map) const { return {map, s.shortcut + s.branch, after, s.shortcut}; }

  Shifted<T> shifted(const Scratch<Affine>& norm) const {
    return {middle.x.data, s.mid, s.grid, s.shift, norm.at()};
  }
};

// Two for each block.
template <class T>
std::vector<Packed<T>> weights_of(const std::vector<BlockOf<T>>& chain, bool transposed) {
  std::vector<Weight> weights;
  for (const BlockOf<T>& b : chain) {
    const BlockShape& s = b.shape;
    const Weight both[] = {Weight(b.first.weight, s.groups, s.mid, s.in),
                           Weight(b.second.weight, s.groups, s.branch, s.mid)};
    for (const Weight& w : both) weights.push_back(transposed ? w.transpose() : w);
  }
  return pack_weights<T>(weights);
}

template <class T>
void forward(const BlockOf<T>& b, const Packed<T>* weights) {
  const Parts<T> p(b);
  const BlockShape& s = b.shape;
  const auto first = gemm(weights[0], p.x, s.batch, {.out = p.middle.x, .measure = b.first.norm.measure}, s.tf32);
  const auto norm = affine_table(b.first.norm, first.sums, s.batch * p.before);
  const auto second =
      gemm(weights[1], p.shifted(norm), s.batch, {.out = p.branch.x, .measure = b.second.norm.measure}, s.tf32);
  activate(p.branch, second.sums, s.shortcut ? Planes<T>() : p.x, p.branch_of(b.out));
  if (s.shortcut) shortcut(s.batch, s.in, s.grid, p.x, p.shortcut_of(b.out));
}

template <class T>
void backward(const BlockOf<T>& b, const Packed<T>* transposed, const T* grad, const BlockGradsOf<T>& grads,
              WeightGrads& weight_grads) {
  const Parts<T> p(b);
  const BlockShape& s = b.shape;
  const Scratch<T> branch_room(s.batch * s.branch * p.after), shifted_room(s.batch * s.mid * p.after),
      middle_room(s.batch * s.mid * p.before);
  const Planes<T> dz(branch_room.at(), s.branch, p.after), dy(middle_room.at(), s.mid, p.before),
      dx(grads.dx, s.in, p.before), gated = p.branch_of(grads.dy);

  activate_grad(p.branch, p.branch_of(grad), p.branch_of(b.out), gated, grads.second, dz);
  gemm(transposed[1], dz, s.batch, {.out = {shifted_room.at(), s.mid, p.after}}, s.tf32);
  const auto norm = shifted_grad(p.middle, Unshifted(shifted_room.at(), s.mid, s.grid, s.shift), grads.first, dy);
  weight_grads.add(transposed[1].shape, p.shifted(norm), dz, s.batch, grads.second.weight);
  weight_grads.add(transposed[0].shape.transpose(), dy, p.x, s.batch, grads.first.weight);
  if (s.shortcut)
    shortcut_grad(s.batch, s.in, s.grid, p.shortcut_of(grad), p.shortcut_of(b.out), p.shortcut_of(grads.dy), dx);
  gemm(transposed[0], dy, s.batch, {.out = dx, .addend = s.shortcut ? dx : gated}, s.tf32);
}

}  // namespace

template <class T>
void blocks(const std::vector<BlockOf<T>>& chain) {
  const auto weights = weights_of(chain, false);
  for (std::size_t i = 0; i < chain.size(); ++i) forward(chain[i], &weights[2 * i]);
}

template <class T>
void blocks_grad(const std::vector<BlockOf<T>>& chain, const T* grad,
                 const std::vector<BlockGradsOf<T>>& grads) {
  const auto transposed = weights_of(chain, true);
  WeightGrads weight_grads(chain[0].shape.tf32);
  for (std::size_t i = chain.size(); i-- > 0; grad = grads[i].dx)
    backward(chain[i], &transposed[2 * i], grad, grads[i], weight_grads);
  weight_grads.finish();
}

#define INSTANTIATE(T)                                                \
  template void blocks(const std::vector<BlockOf<T>>&);               \
  template void blocks_grad(const std::vector<BlockOf<T>>&, const T*, \
                            const std::vector<BlockGradsOf<T>>&);
LIT_SHIFT_EACH_TYPE(INSTANTIATE)

}  // namespace lit_shift::cuda
