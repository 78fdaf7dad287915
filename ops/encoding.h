// Structs that Python has to keep between calls, such as the steps of an inference program.
//
// Python never lays a struct out. It passes the fields by name to an `encode_*` op, which returns
// the struct's bytes as opaque 64-bit words, and it stacks those into an int64 table. So a field's
// position is known to the C++ definition alone.
#pragma once

#include <cstring>
#include <span>
#include <vector>

#include "index.h"
#include "tensors.h"

namespace lit_shift {

using Encoded = std::vector<Index>;

template <class Row>
constexpr Index kEncodedWords = sizeof(Row) / sizeof(Index);

template <class Row>
Encoded encode(const Row& row) {
  static_assert(std::has_unique_object_representations_v<Row> && sizeof(Row) % sizeof(Index) == 0);
  Encoded words(kEncodedWords<Row>);
  std::memcpy(words.data(), &row, sizeof row);
  return words;
}

// For a struct that is a field of another.
template <class Row>
Row decode(const Encoded& words, const char* name) {
  STD_TORCH_CHECK(Index(words.size()) == kEncodedWords<Row>, name, " must be ", kEncodedWords<Row>,
                  " encoded words, got ", words.size());
  Row row;
  std::memcpy(&row, words.data(), sizeof row);
  return row;
}

template <class Row>
std::span<const Row> decode_table(const Tensor& table, const char* name) {
  if (table.numel() == 0) return {};
  STD_TORCH_CHECK(table.is_cpu() && table.scalar_type() == ScalarType::Long && table.dim() == 2 &&
                  table.size(1) == kEncodedWords<Row> && table.is_contiguous(),
                  name, " must be a contiguous int64 table of ", kEncodedWords<Row>, " columns on the CPU");
  return {static_cast<const Row*>(table.data_ptr()), std::size_t(table.size(0))};
}

}  // namespace lit_shift
