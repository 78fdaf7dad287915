// Checks tensors and hands them to a device's shift kernels. lit_shift/native/schemas.py declares
// these ops, and tensors.h says what must be defined before this file.
#pragma once

namespace lit_shift {
namespace {

// A feature map whose sizes define the call.
template <class T>
struct Map {
  Index batch, channels;
  Grid grid;
  T* data;

  Map(const Tensor& tensor, const char* name, Index stride = 1) {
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

  Shift shift(const Tensor& tensor, Index count) const {
    if constexpr (kOnHost) {
      const Index* values = checked<Index>(tensor, "offsets", {count});
      const Index limit = count * grid.pixels();
      for (Index c = 0; c < count; ++c)
        STD_TORCH_CHECK(-limit <= values[c] && values[c] <= limit, "offset ", values[c],
                        " is longer than a sample of ", limit, " elements");
      return {values};
    } else {
      const std::int32_t* plan = checked<std::int32_t>(tensor, "offsets", {3 * count, 4});
      return {nullptr, reinterpret_cast<const Reach*>(plan),
              reinterpret_cast<const Reader*>(plan + 4 * count)};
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
  const Call call(tensor);
  by_type(tensor, [&](auto zero) { body(Map<decltype(zero)>(tensor, name, stride)); });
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
ConvShape conv_shape(const Map<T>& x, Index out, Index groups, const Tensor& offsets,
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

// A layer travels as [weight, gamma, beta, stats], and a first layer then has its memo. Its
// gradients are [weight, gamma, beta].
using Tensors = std::vector<Tensor>;

template <class T>
struct Layer {
  Index out, in, groups, size;
  ConvNormOf<T> values;

  Layer(const Tensors& list, Index inputs, Index group_count, Index kernel_size, bool measure,
        double eps)
      : in(inputs), groups(group_count), size(kernel_size) {
    STD_TORCH_CHECK(list.size() >= 4, "a layer has the wrong number of tensors");
    out = leading(list[0], "weight", 4);
    check_groups(groups, {in, out});
    const LayerGrads own = parameters(list);
    values = {groups, in / groups * size * size, own.weight,
              {out, own.gamma, own.beta, checked<float>(list[3], "stats", {2, out}), measure, eps}};
  }

  Layer& with_memo(const Tensor& memo, const Map<T>& x, Index stride) {
    if constexpr (kOnHost) {
      const Index depth = values.norm.measure ? values.depth : 0;
      values.mean = checked<float>(memo, "memo", {groups + out, depth});
      values.weighted_covariance = values.mean + groups * depth;
    } else {
      values.map = x.map(memo, "memo", out, stride);
    }
    return *this;
  }

  LayerGrads parameters(const Tensors& list) const {
    STD_TORCH_CHECK(list.size() >= 3, "a layer has the wrong number of tensors");
    return {checked<float>(list[0], "weight", {out, in / groups, size, size}),
            checked<float>(list[1], "batch-norm's weight", {out}),
            checked<float>(list[2], "batch-norm's bias", {out})};
  }
};

Tensors slice(const Tensors& list, std::size_t first, std::size_t count) {
  return {list.begin() + first, list.begin() + first + count};
}

// Each block travels as its two layers, z, out and its offsets.
template <class T>
struct Chain {
  static constexpr std::size_t kTensors = 12;
  std::vector<Map<T>> inputs;
  std::vector<Layer<T>> layers;
  std::vector<BlockOf<T>> blocks;

  Chain(Tensor input, const Tensors& list, const OptionalTensor& keep, Index groups,
        const std::vector<Index>& strides, bool measure1, bool measure2, double eps1, double eps2,
        bool tf32) {
    const Index count = strides.size();
    STD_TORCH_CHECK(count > 0 && list.size() == count * kTensors, "a chain of ", count,
                    " blocks cannot have ", list.size(), " tensors");
    for (Index i = 0; i < count; ++i) {
      const Tensors own = slice(list, i * kTensors, kTensors);
      const Tensor &z = own[9], &out = own[10], &offsets = own[11];
      const Map<T> x(input, "x", strides[i]);
      const auto first = Layer<T>(own, x.channels, groups, 1, measure1, eps1).with_memo(own[4], x, 1);
      const Layer<T> second(slice(own, 5, 4), first.out, groups, 1, measure2, eps2);
      check_rank(out, "out", 4);
      const bool concat = out.size(1) != second.out;
      STD_TORCH_CHECK(strides[i] <= 2, "a block's stride must be 1 or 2, got ", strides[i]);
      STD_TORCH_CHECK(concat || (second.out == x.channels && strides[i] == 1),
                      "a branch that is added must keep its input's shape");
      const BlockShape shape{x.batch, x.channels, first.out, second.out, groups,
                             concat ? x.channels : 0, x.grid, x.shift(offsets, first.out), tf32};
      const float* factors = checked<float>(keep, "keep", {count, x.batch});
      blocks.push_back({shape, x.data, factors ? factors + i * x.batch : nullptr, first.values,
                        second.values, x.result(z, "z", second.out),
                        x.result(out, "out", shape.shortcut + second.out)});
      inputs.push_back(x);
      layers.insert(layers.end(), {first, second});
      input = out;
    }
    inputs.emplace_back(input, "out");
  }
};

void blocks(Tensor x, Tensors list, OptionalTensor keep, Index groups, std::vector<Index> strides,
            bool measure1, bool measure2, double eps1, double eps2, bool tf32) {
  with_map(x, "x", 1, [&]<class T>(const Map<T>&) {
    const Chain<T> chain(x, list, keep, groups, strides, measure1, measure2, eps1, eps2, tf32);
    device::blocks(chain.blocks);
  });
}

// `flows` is room for the gradient of each block's input, and then of the last one's output.
void blocks_grad(Tensor x, Tensors list, OptionalTensor keep, Index groups,
                 std::vector<Index> strides, bool measure1, bool measure2, double eps1, double eps2,
                 Tensor grad, Tensors flows, Tensors parameter_grads, bool tf32) {
  with_map(x, "x", 1, [&]<class T>(const Map<T>&) {
    const Chain<T> chain(x, list, keep, groups, strides, measure1, measure2, eps1, eps2, tf32);
    const std::size_t count = chain.blocks.size();
    STD_TORCH_CHECK(flows.size() == count + 1 && parameter_grads.size() == 6 * count,
                    "wrong number of gradients for ", count, " blocks");
    std::vector<BlockGradsOf<T>> grads;
    for (std::size_t i = 0; i < count; ++i)
      grads.push_back({chain.inputs[i + 1].like(flows[i + 1], "dy"),
                       chain.inputs[i].like(flows[i], "dx"),
                       chain.layers[2 * i].parameters(slice(parameter_grads, 6 * i, 3)),
                       chain.layers[2 * i + 1].parameters(slice(parameter_grads, 6 * i + 3, 3))});
    device::blocks_grad(chain.blocks, chain.inputs.back().like(grad, "grad"), grads);
  });
}

template <class T>
Layer<T> stem_layer(const Map<T>& x, const Tensors& list, bool measure, double eps) {
  STD_TORCH_CHECK(list.size() == 5, "the stem has the wrong number of tensors");
  return Layer<T>(list, x.channels, 1, 3, measure, eps).with_memo(list[4], x, x.grid.stride);
}

void stem(Tensor x, Tensors layer, Index stride, bool measure, double eps, Tensor out, bool tf32) {
  with_map(x, "x", stride, [&](const auto& in) {
    const auto conv = stem_layer(in, layer, measure, eps);
    device::stem({in.batch, in.channels, conv.out, in.grid, tf32}, in.data, conv.values,
                 in.result(out, "out", conv.out));
  });
}

void stem_grad(Tensor x, Tensors layer, Index stride, bool measure, double eps, Tensor out,
               Tensor grad, Tensors grads, bool tf32) {
  with_map(x, "x", stride, [&](const auto& in) {
    const auto conv = stem_layer(in, layer, measure, eps);
    device::stem_grad({in.batch, in.channels, conv.out, in.grid, tf32},
                      in.result(grad, "grad", conv.out), in.result(out, "out", conv.out), in.data,
                      conv.values, conv.parameters(grads));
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
