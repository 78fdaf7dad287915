// Checks tensors and hands them to a device's shift kernels. lit_shift/native/schemas.py declares
// these ops, and tensors.h says what must be defined before this file.
#pragma once

#include "encoding.h"

namespace lit_shift {
namespace {

// A feature map whose sizes define the call.
template <class T>
struct FeatureMap {
  Index batch, channels;
  Grid grid;
  T* data;

  FeatureMap(const Tensor& tensor, const char* name, Index stride = 1) {
    check_rank(tensor, name, 4);
    batch = tensor.size(0), channels = tensor.size(1);
    grid = {tensor.size(2), tensor.size(3), stride};
    STD_TORCH_CHECK(channels > 0 && grid.pixels() > 0, name, " has no channels or no pixels");
    STD_TORCH_CHECK(0 < stride && stride < Index{1} << 31, "stride is out of range: ", stride);
    data = like(tensor, name);
  }

  T* like(const Tensor& tensor, const char* name) const { return map(tensor, name, channels, 1); }

  // A map on the strided grid.
  T* result(const Tensor& tensor, const char* name, Index count) const {
    return map(tensor, name, count, grid.stride);
  }

  T* map(const Tensor& tensor, const char* name, Index count, Index stride) const {
    const Grid own{grid.height, grid.width, stride};
    STD_TORCH_CHECK(kOnHost || count * own.out_pixels() < Index{1} << 31, "on a GPU, a sample of ",
                    name, " must have fewer than 2^31 elements");
    return checked<T>(tensor, name, {batch, count, own.out_height(), own.out_width()});
  }

  ShiftOffsets shift(const Tensor& tensor, Index count) const {
    if constexpr (kOnHost) {
      const Index* values = checked<Index>(tensor, "offsets", {count});
      const Index limit = count * grid.pixels();
      for (Index c = 0; c < count; ++c)
        STD_TORCH_CHECK(-limit <= values[c] && values[c] <= limit, "offset ", values[c],
                        " is longer than a sample of ", limit, " elements");
      return {values};
    } else {
      static_assert(kEncodedWords<ChannelPlan> == 2 && kEncodedWords<Reader> == 2);
      const Index* plan = checked<Index>(tensor, "offsets", {6 * count});  // from plan_shift
      return {.plans = reinterpret_cast<const ChannelPlan*>(plan),
              .readers = reinterpret_cast<const Reader*>(plan + 2 * count)};
    }
  }
};

Index leading(const Tensor& tensor, const char* name, Index rank) {
  check_rank(tensor, name, rank);
  STD_TORCH_CHECK(tensor.numel() > 0, name, " is empty");
  return tensor.size(0);
}

void check_groups(Index groups, Sizes widths) {
  for (Index width : widths)
    STD_TORCH_CHECK(groups > 0 && width % groups == 0, width, " channels do not divide into ",
                    groups, " groups");
}

float* pointwise(const Tensor& weight, const char* name, const ConvShape& s) {
  return checked<float>(weight, name, {s.out, s.in / s.groups, 1, 1});
}

// Calls body(map) on the tensor's device, with the map of the tensor's type.
template <class Body>
void with_map(const Tensor& tensor, const char* name, Index stride, Body body) {
  const OpScope scope(tensor);
  dispatch_dtype(tensor, [&](auto zero) { body(FeatureMap<decltype(zero)>(tensor, name, stride)); });
}

void shift(Tensor x, Tensor offsets, Tensor out) {
  with_map(x, "x", 1, [&](const auto& in) {
    device::shift(in.batch, in.channels, in.grid.pixels(), in.shift(offsets, in.channels), in.data,
                  in.like(out, "out"));
  });
}

void shift_grad(Tensor grad, Tensor offsets, Tensor dx) {
  with_map(grad, "grad", 1, [&](const auto& in) {
    device::shift_grad(in.batch, in.channels, in.grid.pixels(), in.shift(offsets, in.channels),
                       in.data, in.like(dx, "dx"));
  });
}

// The convolution's `out` channels are the last ones of `result`.
template <class T>
ConvShape conv_shape(const FeatureMap<T>& x, Index out, Index groups, const Tensor& offsets,
                     const Tensor& result, bool tf32) {
  check_groups(groups, {x.channels, out});
  check_rank(result, "the result", 4);
  STD_TORCH_CHECK(result.size(1) >= out, "the result has fewer than ", out, " channels");
  return {x.batch, x.channels, out, groups, result.size(1) - out, x.grid,
          x.shift(offsets, x.channels), tf32};
}

void shift_conv(Tensor x, Tensor weight, OptionalTensor bias, Tensor offsets, Index groups,
                Index stride, Tensor out, bool tf32) {
  with_map(x, "x", stride, [&](const auto& in) {
    const ConvShape s = conv_shape(in, leading(weight, "weight", 4), groups, offsets, out, tf32);
    device::shift_conv(s, in.data, pointwise(weight, "weight", s),
                       checked<float>(bias, "bias", {s.out}),
                       in.result(out, "out", s.shortcut + s.out));
  });
}

void shift_conv_input_grad(Tensor grad, Tensor weight, Tensor offsets, Index groups, Index stride,
                           Tensor dx, bool tf32) {
  with_map(dx, "dx", stride, [&](const auto& in) {
    const ConvShape s = conv_shape(in, leading(weight, "weight", 4), groups, offsets, grad, tf32);
    device::shift_conv_input_grad(s, in.result(grad, "grad", s.shortcut + s.out),
                                  pointwise(weight, "weight", s), in.data);
  });
}

void shift_conv_weight_grad(Tensor grad, Tensor x, Tensor offsets, Index groups, Index stride,
                            Tensor dw, bool tf32) {
  with_map(x, "x", stride, [&](const auto& in) {
    const ConvShape s = conv_shape(in, leading(dw, "dw", 4), groups, offsets, grad, tf32);
    device::shift_conv_weight_grad(s, in.result(grad, "grad", s.shortcut + s.out), in.data,
                                   pointwise(dw, "dw", s));
  });
}

// The sizes of a convolution and its batch-norm, against which it checks their tensors. `suffix` ends
// their names in the schema: "1" or "2" in a block, and "" in the stem.
struct ConvBnShape {
  Index out, in, groups, kernel_size;
  std::string suffix;

  ConvBnShape(const Tensor& weight, Index inputs, Index group_count, Index size, const char* name_suffix)
      : in(inputs), groups(group_count), kernel_size(size), suffix(name_suffix) {
    out = leading(weight, ("weight" + suffix).c_str(), 4);
    check_groups(groups, {in, out});
  }

  template <class T>
  ConvBnOf<T> layer(const Tensor& weight, const Tensor& gamma, const Tensor& beta, const Tensor& stats,
                    bool use_batch_stats, double eps) const {
    return {.groups = groups,
            .depth = in / groups * kernel_size * kernel_size,
            .weight = like_weight(weight, "weight"),
            .norm = {out, floats(gamma, "gamma", {out}), floats(beta, "beta", {out}),
                     floats(stats, "stats", {2, out}), use_batch_stats, eps}};
  }

  ConvBnGrads grads(const Tensor& dweight, const Tensor& dgamma, const Tensor& dbeta) const {
    return {like_weight(dweight, "dweight"), floats(dgamma, "dgamma", {out}), floats(dbeta, "dbeta", {out})};
  }

 private:
  float* floats(const Tensor& tensor, const char* name, Sizes shape) const {
    return checked<float>(tensor, (name + suffix).c_str(), shape);
  }

  float* like_weight(const Tensor& tensor, const char* name) const {
    return floats(tensor, name, {out, in / groups, kernel_size, kernel_size});
  }
};

// Points a layer that reads `x` at what it saves for its backward pass; see `ConvBnOf`. On the CPU, `saved`
// may go on with room for `spare` floats, which is then returned.
template <class T>
T* attach_saved(ConvBnOf<T>& layer, const Tensor& saved, const FeatureMap<T>& x, Index stride, Index spare = 0) {
  const Index out = layer.norm.channels;
  if constexpr (kOnHost) {
    const Index depth = layer.norm.use_batch_stats ? layer.depth : 0;
    check_rank(saved, "saved", 2);
    const Index rows = layer.groups + out, more = depth && saved.size(0) != rows ? ceil_div(spare, depth) : 0;
    layer.input_mean = checked<float>(saved, "saved", {rows + more, depth});
    layer.weighted_covariance = layer.input_mean + layer.groups * depth;
    return more ? layer.input_mean + rows * depth : nullptr;
  } else {
    layer.conv_out = x.map(saved, "saved", out, stride);
    return nullptr;
  }
}

// Holds one operand of each block of a chain, in running order.
using PerBlock = std::vector<Tensor>;

void check_lengths(std::size_t blocks, std::initializer_list<std::size_t> lengths) {
  STD_TORCH_CHECK(blocks > 0, "a chain must have a block");
  for (const std::size_t length : lengths)
    STD_TORCH_CHECK(length == blocks, "each list must have a tensor for each of the ", blocks,
                    " blocks, but one has ", length);
}

// In a smaller plane, an offset does not tell its move.
void check_padded(const BlockShape& shape) {
  STD_TORCH_CHECK(kOnHost, "only the CPU's blocks can pad their shift");
  STD_TORCH_CHECK(shape.grid.height >= 2 && shape.grid.width >= 3, "a padded shift needs a plane of 2 x 3 or more");
  for (Index c = 0; c < shape.mid; ++c) {
    const Index offset = shape.shift.offsets[c], width = shape.grid.width;
    STD_TORCH_CHECK(-width - 1 <= offset && offset <= width + 1 && floor_mod(offset + 1, width) <= 2,
                    "a padded shift moves by one pixel, got the offset ", offset);
  }
}

// The operands that `blocks` and `blocks_grad` share.
struct ChainOperands {
  const Tensor& x;
  const PerBlock &weight1, &gamma1, &beta1, &weight2, &gamma2, &beta2, &offsets;
  const OptionalTensor& branch_scale;
  const std::vector<Index> &strides, &relus;
  Index groups;
  bool use_batch_stats1, use_batch_stats2;
  double eps1, eps2;
  const PerBlock &stats1, &saved, &stats2, &z, &out;
  bool tf32, bfloat16, padded;
};

// The same, checked, and as the kernels take them.
template <class T>
struct Chain {
  std::vector<BlockOf<T>> blocks;
  std::vector<FeatureMap<T>> maps;  // each block's input, and then the last one's output
  std::vector<ConvBnShape> shapes1, shapes2;

  explicit Chain(const ChainOperands& a) {
    const Index count = a.strides.size();
    check_lengths(count, {a.weight1.size(), a.gamma1.size(), a.beta1.size(), a.weight2.size(), a.gamma2.size(),
                          a.beta2.size(), a.offsets.size(), a.stats1.size(), a.saved.size(), a.stats2.size(),
                          a.z.size(), a.out.size(), a.relus.size()});
    for (Index i = 0; i < count; ++i) {
      const Index stride = a.strides[i];
      const FeatureMap<T>& x = maps.emplace_back(i ? a.out[i - 1] : a.x, "x", stride);
      const ConvBnShape& conv1 = shapes1.emplace_back(a.weight1[i], x.channels, a.groups, 1, "1");
      const ConvBnShape& conv2 = shapes2.emplace_back(a.weight2[i], conv1.out, a.groups, 1, "2");
      auto layer1 = conv1.layer<T>(a.weight1[i], a.gamma1[i], a.beta1[i], a.stats1[i], a.use_batch_stats1, a.eps1);
      auto layer2 = conv2.layer<T>(a.weight2[i], a.gamma2[i], a.beta2[i], a.stats2[i], a.use_batch_stats2, a.eps2);

      check_rank(a.out[i], "out", 4);
      const Index shortcut = a.out[i].size(1) != conv2.out ? x.channels : 0;
      STD_TORCH_CHECK(stride <= 2, "a block's stride must be 1 or 2, got ", stride);
      STD_TORCH_CHECK(shortcut || (conv2.out == x.channels && stride == 1),
                      "a branch that is added must keep its input's shape");
      const float* scales = checked<float>(a.branch_scale, "branch_scale", {count, x.batch});
      blocks.push_back({.shape = {x.batch, x.channels, conv1.out, conv2.out, a.groups, shortcut, x.grid,
                                  x.shift(a.offsets[i], conv1.out), a.relus[i] != 0, a.tf32, a.bfloat16,
                                  a.padded},
                        .x = x.data,
                        .branch_scale = scales ? scales + i * x.batch : nullptr,
                        .layer1 = layer1,
                        .layer2 = layer2,
                        .z = x.result(a.z[i], "z", conv2.out),
                        .out = x.result(a.out[i], "out", shortcut + conv2.out)});
      BlockOf<T>& block = blocks.back();
      if (a.padded) check_padded(block.shape);
      block.saved_mid = attach_saved(block.layer1, a.saved[i], x, 1, block.shape.saved_mid_size());
    }
    maps.emplace_back(a.out.back(), "out");
  }
};

void blocks(Tensor x, PerBlock weight1, PerBlock gamma1, PerBlock beta1, PerBlock weight2, PerBlock gamma2,
            PerBlock beta2, PerBlock offsets, OptionalTensor branch_scale, std::vector<Index> strides,
            std::vector<Index> relus, Index groups, bool use_batch_stats1, bool use_batch_stats2, double eps1,
            double eps2, PerBlock stats1, PerBlock saved, PerBlock stats2, PerBlock z, PerBlock out, bool tf32,
            bool bfloat16, bool padded) {
  with_map(x, "x", 1, [&]<class T>(const FeatureMap<T>&) {
    const Chain<T> chain({x, weight1, gamma1, beta1, weight2, gamma2, beta2, offsets, branch_scale, strides, relus,
                          groups, use_batch_stats1, use_batch_stats2, eps1, eps2, stats1, saved, stats2, z, out,
                          tf32, bfloat16, padded});
    device::blocks(chain.blocks);
  });
}

void blocks_grad(Tensor grad, Tensor x, PerBlock weight1, PerBlock gamma1, PerBlock beta1, PerBlock weight2,
                 PerBlock gamma2, PerBlock beta2, PerBlock offsets, OptionalTensor branch_scale,
                 std::vector<Index> strides, std::vector<Index> relus, Index groups, bool use_batch_stats1,
                 bool use_batch_stats2, double eps1, double eps2, PerBlock stats1, PerBlock saved, PerBlock stats2,
                 PerBlock z, PerBlock out, PerBlock dy, PerBlock dx, PerBlock dweight1, PerBlock dgamma1, PerBlock dbeta1,
                 PerBlock dweight2, PerBlock dgamma2, PerBlock dbeta2, bool tf32, bool bfloat16, bool padded) {
  with_map(x, "x", 1, [&]<class T>(const FeatureMap<T>&) {
    const Chain<T> chain({x, weight1, gamma1, beta1, weight2, gamma2, beta2, offsets, branch_scale, strides, relus,
                          groups, use_batch_stats1, use_batch_stats2, eps1, eps2, stats1, saved, stats2, z, out,
                          tf32, bfloat16, padded});
    check_lengths(strides.size(), {dy.size(), dx.size(), dweight1.size(), dgamma1.size(), dbeta1.size(),
                                   dweight2.size(), dgamma2.size(), dbeta2.size()});
    std::vector<BlockGradsOf<T>> grads;
    for (std::size_t i = 0; i < strides.size(); ++i)
      grads.push_back({.dy = chain.maps[i + 1].like(dy[i], "dy"),
                       .dx = chain.maps[i].like(dx[i], "dx"),
                       .layer1 = chain.shapes1[i].grads(dweight1[i], dgamma1[i], dbeta1[i]),
                       .layer2 = chain.shapes2[i].grads(dweight2[i], dgamma2[i], dbeta2[i])});
    device::blocks_grad(chain.blocks, chain.maps.back().like(grad, "grad"), grads);
  });
}

void stem(Tensor x, Tensor weight, Tensor gamma, Tensor beta, Index stride, bool use_batch_stats, double eps,
          Tensor stats, Tensor saved, Tensor out, bool tf32) {
  with_map(x, "x", stride, [&]<class T>(const FeatureMap<T>& in) {
    const ConvBnShape conv(weight, in.channels, 1, 3, "");
    auto layer = conv.layer<T>(weight, gamma, beta, stats, use_batch_stats, eps);
    attach_saved(layer, saved, in, stride);
    device::stem({in.batch, in.channels, conv.out, in.grid, tf32}, in.data, layer, in.result(out, "out", conv.out));
  });
}

void stem_grad(Tensor grad, Tensor x, Tensor weight, Tensor gamma, Tensor beta, Index stride, bool use_batch_stats,
               double eps, Tensor stats, Tensor saved, Tensor out, Tensor dweight, Tensor dgamma, Tensor dbeta,
               bool tf32) {
  with_map(x, "x", stride, [&]<class T>(const FeatureMap<T>& in) {
    const ConvBnShape conv(weight, in.channels, 1, 3, "");
    auto layer = conv.layer<T>(weight, gamma, beta, stats, use_batch_stats, eps);
    attach_saved(layer, saved, in, stride);
    device::stem_grad({in.batch, in.channels, conv.out, in.grid, tf32}, in.result(grad, "grad", conv.out),
                      in.result(out, "out", conv.out), in.data, layer, conv.grads(dweight, dgamma, dbeta));
  });
}

void bind_shift(torch::stable::detail::StableLibrary& m) {
  m.impl("shift", TORCH_BOX(&shift));
  m.impl("shift_grad", TORCH_BOX(&shift_grad));
  m.impl("shift_conv", TORCH_BOX(&shift_conv));
  m.impl("shift_conv_input_grad", TORCH_BOX(&shift_conv_input_grad));
  m.impl("shift_conv_weight_grad", TORCH_BOX(&shift_conv_weight_grad));
  m.impl("blocks", TORCH_BOX(&blocks));
  m.impl("blocks_grad", TORCH_BOX(&blocks_grad));
  m.impl("stem", TORCH_BOX(&stem));
  m.impl("stem_grad", TORCH_BOX(&stem_grad));
}

}  // namespace
}  // namespace lit_shift
