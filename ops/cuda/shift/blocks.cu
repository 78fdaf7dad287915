// A block, forward and backward; `BlockOf` has the formula. Maps are NCHW.
//
// The wide map between the convolutions, `mid`, is stored as the first one leaves it. The second one and its
// weight's gradient apply batch-norm, ReLU and both shifts as they load it, and batch-norm's backward pass
// undoes the shifts as it loads the gradient. So neither the activated nor the shifted map is ever stored.
#include "conv.h"
#include "batch_norm.h"

namespace lit_shift::cuda {
namespace {

// A block's maps and weights, as the kernels take them.
template <class T>
struct BlockMaps {
  const BlockShape& s;
  Index before, after;  // the pixels of a plane, before and after the stride
  Planes<T> x;
  BnInput<T> mid, branch;  // conv1(x) and z, each with its batch-norm

  explicit BlockMaps(const BlockOf<T>& b)
      : s(b.shape), before(s.grid.pixels()), after(s.grid.out_pixels()), x(b.x, s.in, before),
        mid{b.layer1.norm, s.batch, {b.layer1.conv_out, s.mid, before}},
        branch{b.layer2.norm, s.batch, {b.z, s.branch, after}, b.branch_scale} {}

  // Of a map like the output.
  Planes<T> shortcut_of(const T* map) const { return {map, s.shortcut + s.branch, after}; }
  Planes<T> branch_of(const T* map) const { return {map, s.shortcut + s.branch, after, s.shortcut}; }

  ShiftedPlanes<T> shifted(const Workspace<Affine>& norm) const {
    return {mid.x.data, s.mid, s.grid, s.shift, norm.at()};
  }
};

// Two for each block.
template <class T>
std::vector<PackedWeight<T>> weights_of(const std::vector<BlockOf<T>>& chain, bool transposed) {
  std::vector<WeightView> weights;
  for (const BlockOf<T>& b : chain) {
    const BlockShape& s = b.shape;
    const WeightView both[] = {WeightView(b.layer1.weight, s.groups, s.mid, s.in),
                               WeightView(b.layer2.weight, s.groups, s.branch, s.mid)};
    for (const WeightView& w : both) weights.push_back(transposed ? w.transpose() : w);
  }
  return pack_weights<T>(weights);
}

template <class T>
void forward(const BlockOf<T>& b, const PackedWeight<T>* weights) {
  const BlockMaps<T> p(b);
  const BlockShape& s = b.shape;
  const Epilogue<T> to_mid{.out = p.mid.x, .collect_stats = b.layer1.norm.use_batch_stats};
  const Epilogue<T> to_z{.out = p.branch.x, .collect_stats = b.layer2.norm.use_batch_stats};
  const auto moments1 = gemm(weights[0], p.x, s.batch, to_mid, s.tf32);
  const auto norm = affine_table(b.layer1.norm, moments1.sums, s.batch * p.before);
  const auto moments2 = gemm(weights[1], p.shifted(norm), s.batch, to_z, s.tf32);
  bn_add(p.branch, moments2.sums, s.shortcut ? Planes<T>() : p.x, s.relu, p.branch_of(b.out));
  if (s.shortcut) shortcut(s.batch, s.in, s.grid, p.x, s.relu, p.shortcut_of(b.out));
}

template <class T>
void backward(const BlockOf<T>& b, const PackedWeight<T>* transposed, const T* grad, const BlockGradsOf<T>& grads,
              WeightGrads& weight_grads) {
  const BlockMaps<T> p(b);
  const BlockShape& s = b.shape;
  const Workspace<T> dz_memory(s.batch * s.branch * p.after), dshifted_memory(s.batch * s.mid * p.after),
      dmid_memory(s.batch * s.mid * p.before);
  const Planes<T> dz(dz_memory.at(), s.branch, p.after), dmid(dmid_memory.at(), s.mid, p.before),
      dx(grads.dx, s.in, p.before);
  const T* dy = s.relu ? grads.dy : grad;

  // Back through any last ReLU and the second batch-norm, to dz.
  bn_add_grad(p.branch, p.branch_of(grad), s.relu ? p.branch_of(b.out) : Planes<T>(), p.branch_of(dy), grads.layer2, dz);
  // Through the second convolution; then the shift, the first ReLU and the first batch-norm, to dmid.
  gemm(transposed[1], dz, s.batch, {.out = {dshifted_memory.at(), s.mid, p.after}}, s.tf32);
  const ShiftTranspose dshifted(dshifted_memory.at(), s.mid, s.grid, s.shift);
  const auto norm = bn_relu_shift_grad(p.mid, dshifted, grads.layer1, dmid);
  // Both weights.
  weight_grads.add(transposed[1].shape, p.shifted(norm), dz, s.batch, grads.layer2.weight);
  weight_grads.add(transposed[0].shape.transpose(), dmid, p.x, s.batch, grads.layer1.weight);
  // dx = the shortcut's gradient + w1' dmid
  const Planes<T> direct = s.shortcut ? shortcut_grad(s.batch, s.in, s.grid, p.shortcut_of(grad),
                                                      s.relu ? p.shortcut_of(b.out) : Planes<T>(), p.shortcut_of(dy), dx)
                                      : p.branch_of(dy);
  gemm(transposed[0], dmid, s.batch, {.out = dx, .residual = direct}, s.tf32);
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
#undef INSTANTIATE

}  // namespace lit_shift::cuda
