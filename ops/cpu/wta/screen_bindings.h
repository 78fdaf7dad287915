// The head's one op that only the CPU has. It follows wta_bindings.h, whose helpers it uses.
#pragma once

namespace lit_shift {
namespace {

void screened_topk(Tensor x, Tensor weight, OptionalTensor bias, Tensor quantized, Tensor scales,
                   Tensor active, Tensor values, Tensor classes) {
  const Index k = Matrix<float>(values, "values").columns;
  const Matrix<float> w(weight, "weight");
  const ActivePairs s = pairs_of(active, w.rows, w.columns);
  STD_TORCH_CHECK(k <= s.num_active, "k must be from 1 to ", s.num_active, ", got ", k);
  const cpu::Int8Rows rows{checked<std::int8_t>(quantized, "quantized", {s.classes, s.width}),
                           checked<float>(scales, "scales", {s.classes})};
  cpu::screened_topk(s, per_sample(s, x, "x"), w.data, checked<float>(bias, "bias", {s.classes}),
                     rows, k, checked<float>(values, "values", {s.batch, k}),
                     checked<Index>(classes, "classes", {s.batch, k}));
}

}  // namespace
}  // namespace lit_shift
