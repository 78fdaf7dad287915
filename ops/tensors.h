// Checked access to tensors. Every pointer that a kernel receives comes through `checked`, so a
// mismatched argument raises instead of being read out of bounds.
//
// Before it includes the bindings, a device defines: the namespace `device` of its kernels;
// `kOnHost`, whether values can be read; `OpScope`, which lives as long as an op;
// `check_device`; and `dispatch_dtype(tensor, body)`, which calls body(T{}) with the type in which
// it takes the tensor.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <string>

namespace lit_shift {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Sizes = std::initializer_list<std::int64_t>;

template <class Range>
std::string describe(const Range& sizes) {
  std::string text;
  for (auto size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

inline void check_rank(const Tensor& tensor, const char* name, std::int64_t rank) {
  STD_TORCH_CHECK(tensor.dim() == rank, name, " must have ", rank, " dimensions, got shape ",
                  describe(tensor.sizes()));
}

void check_device(const Tensor& tensor, const char* name);

template <class T>
inline constexpr ScalarType kScalarType = torch::headeronly::CppTypeToScalarType<T>::value;

template <class T>
T* checked(const Tensor& tensor, const char* name, Sizes shape) {
  constexpr ScalarType dtype = kScalarType<T>;
  check_device(tensor, name);
  const auto sizes = tensor.sizes();
  STD_TORCH_CHECK(tensor.scalar_type() == dtype, name, " must be ", toString(dtype), ", got ",
                  toString(tensor.scalar_type()));
  STD_TORCH_CHECK(std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end()), name,
                  " must have shape ", describe(shape), ", got ", describe(sizes));
  STD_TORCH_CHECK(tensor.is_contiguous(), name, " must be contiguous");
  return static_cast<T*>(tensor.data_ptr());
}

template <class T>
T* checked(const OptionalTensor& tensor, const char* name, Sizes shape) {
  return tensor ? checked<T>(*tensor, name, shape) : nullptr;
}

}  // namespace lit_shift
