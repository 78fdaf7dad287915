// The whole-network op of a CPU.
#pragma once

#include "../../tensors.h"
#include "../runtime.h"
#include "network.h"

namespace lit_shift::cpu {

template <class Row>
std::span<const Row> table(const Tensor& tensor, const char* name) {
  check_rank(tensor, name, 2);
  const Index* data = checked<Index>(tensor, name, {tensor.size(0), sizeof(Row) / sizeof(Index)});
  return {reinterpret_cast<const Row*>(data), std::size_t(tensor.size(0))};
}

// The tables are the steps, the parts, the runs, the result's place and the weights.
inline Program program_of(const std::vector<Tensor>& tables, bool bfloat16, const Tensor& x) {
  STD_TORCH_CHECK(tables.size() == 5, "a program has 5 tables, got ", tables.size());
  const NetworkMicro* words = network_micro(bfloat16);
  STD_TORCH_CHECK(words, "the instruction set in use has no bfloat16 dot products");
  check_rank(x, "x", 4);
  const auto result = table<Place>(tables[3], "result");
  STD_TORCH_CHECK(result.size() == 1, "a program has one result, got ", result.size());
  const Index size = tables[4].numel();
  return {table<Step>(tables[0], "steps"),
          table<Part>(tables[1], "parts"),
          table<Run>(tables[2], "runs"),
          {checked<float>(tables[4], "weights", {size}), std::size_t(size)},
          result[0],
          x.size(1),
          *words};
}

// Returns 0; or, having done nothing, the size of buffer that it needs.
inline Index network(Tensor x, std::vector<Tensor> tables, bool bfloat16, OptionalTensor weight,
                     OptionalTensor bias, Tensor buffer, Tensor out) {
  const Program program = program_of(tables, bfloat16, x);
  const Layout layout(program, x.size(2), x.size(3));
  const Index batch = x.size(0), workers = thread_count();
  const Index channels = program.result.rows * program.micro.channels_per_word;
  const bool averages = weight || out.dim() == 2;
  const Index width = weight && weight->dim() ? weight->size(0) : channels;
  const Ending ending{averages, width, checked<float>(weight, "weight", {width, channels}),
                      checked<float>(bias, "bias", {width})};
  const Grid last = layout.result;
  float* result = averages ? checked<float>(out, "out", {batch, width})
                           : checked<float>(out, "out", {batch, width, last.height, last.width});
  float* words = checked<float>(buffer, "buffer", {buffer.numel()});
  if (const Index room = network_room(program, layout, batch, workers); room > buffer.numel())
    return room;
  STD_TORCH_CHECK(reinterpret_cast<std::uintptr_t>(words) % 64 == 0,
                  "the buffer must start on a cache line");
  const float* images = checked<float>(x, "x", {batch, x.size(1), x.size(2), x.size(3)});
  run_network(program, layout, ending, images, batch, workers, words, result);
  return 0;
}

}  // namespace lit_shift::cpu
