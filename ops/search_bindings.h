// The op of the head's search. It follows wta_bindings.h, whose helpers it uses.
#pragma once

namespace lit_shift {
namespace {

template <class T>
PerSample<T> one_or_each(const OptionalTensor& tensor, const char* name, Index batch) {
  if (!tensor) return {};
  const Matrix<T> given(*tensor, name);
  STD_TORCH_CHECK(given.rows == 1 || given.rows == batch, name, " must have 1 or ", batch, " rows");
  return {given.data, given.columns, given.rows == 1};
}

void bounded_topk(Tensor x, Tensor within, Tensor across, Tensor weight, OptionalTensor bias, bool unit_rows,
                  Tensor codes, Tensor scales, Tensor anchors, Tensor centre, Tensor turned_mean,
                  OptionalTensor permitted, OptionalTensor excluded, double deviations, Index limit, Tensor values,
                  Tensor classes, Tensor computed) {
  const OpScope scope(x);
  const Matrix<float> queries(x, "x"), best(values, "values");
  check_rank(weight, "weight", 2);
  const Index batch = queries.rows, width = queries.columns, rows = weight.size(0), coded = turned_mean.numel();
  STD_TORCH_CHECK(coded > 0 && coded % 8 == 0 && coded <= 1 << 20, "codes must have a multiple of 8 coordinates");
  STD_TORCH_CHECK(best.columns <= rows && rows <= 1 << 30, "k must be from 1 to ", rows, ", got ", best.columns);
  check_rank(within, "within", 3);
  const Index blocks = within.size(0), size = within.size(1);
  STD_TORCH_CHECK(blocks * size == coded && width <= coded, "the turn must cover the width");
  const CodeLayout layout{rows, coded / 4, 2, 16};
  const Index padded = layout.blocks() * CodeLayout::kBlock;
  const bool is_bfloat16 = weight.scalar_type() == ScalarType::BFloat16;
  const bool is_float16 = weight.scalar_type() == ScalarType::Half && !kOnHost;
  const auto weight_as = [&]<class T>(T) -> const void* { return checked<T>(weight, "weight", {rows, width}); };
  const void* exact = is_bfloat16 ? weight_as(c10::BFloat16{}) : is_float16 ? weight_as(c10::Half{}) : weight_as(0.f);
  if (permitted) checked<bool>(*permitted, "permitted", {Matrix<bool>(*permitted, "permitted").rows, rows});
  const Search search{
      .batch = batch, .k = best.columns, .limit = std::clamp<Index>(limit, 0, rows),
      .deviations = float(deviations),
      .x = queries.data,
      .centre = checked<float>(centre, "centre", {width}),
      .turned_mean = checked<float>(turned_mean, "turned_mean", {coded}),
      .bias = checked<float>(bias, "bias", {rows}),
      .turn = {checked<float>(within, "within", {blocks, size, size}), checked<float>(across, "across", {blocks, blocks}),
               blocks, size},
      .rows = {layout, codes_of<std::uint8_t>(codes, layout), checked<std::int32_t>(scales, "scales", {padded}),
               checked<float>(anchors, "anchors", {padded})},
      .exact = {exact, width, is_bfloat16, is_float16, unit_rows},
      .permitted = one_or_each<bool>(permitted, "permitted", batch),
      .excluded = one_or_each<Index>(excluded, "excluded", batch),
      .values = checked<float>(values, "values", {batch, best.columns}),
      .classes = checked<Index>(classes, "classes", {batch, best.columns}),
      .computed = checked<Index>(computed, "computed", {batch})};
  if (batch) device::bounded_topk(search);
}

void bind_search(torch::stable::detail::StableLibrary& m) { m.impl("bounded_topk", TORCH_BOX(&bounded_topk)); }

}  // namespace
}  // namespace lit_shift
