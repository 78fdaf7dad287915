// `cpu_network`, and the ops that encode the tables of its program.
#pragma once

#include "../../network_bindings.h"
#include "../runtime.h"
#include "network.h"

namespace lit_shift::cpu {

inline Encoded encode_cpu_conv(Index row, Index depth, Index channels, Index offset) {
  return encode(PackedConv{.row = row, .depth = depth, .channels = channels, .offset = offset});
}

inline Encoded encode_cpu_run(Encoded conv, Index dy, Index dx, Encoded incoming1, Encoded incoming2) {
  return encode(ChannelRun{
      .conv = decode<PackedConv>(conv, "conv"),
      .dy = dy,
      .dx = dx,
      .incoming = {decode<PackedConv>(incoming1, "incoming1"), decode<PackedConv>(incoming2, "incoming2")}});
}

inline Encoded encode_cpu_group(Encoded conv, Index first_run, Index runs) {
  return encode(ConvGroup{.conv = decode<PackedConv>(conv, "conv"), .first_run = first_run, .runs = runs});
}

inline Encoded encode_cpu_step(Index kind, Index source, Index target, Index stride, Index first_group,
                               Index groups, Index shortcut, Index shortcut_row, Index pooled_rows,
                               Index zero_points, Index relu) {
  return encode(Step{.kind = kind, .source = source, .target = target, .stride = stride,
                     .first_group = first_group, .groups = groups, .shortcut = shortcut,
                     .shortcut_row = shortcut_row, .pooled_rows = pooled_rows, .zero_points = zero_points,
                     .relu = relu});
}

inline void run_on_torch_threads(Index workers, const std::function<void(Index)>& body) {
  parallel(workers, [&body](Index, Index first, Index last) {
    for (Index worker = first; worker < last; ++worker) body(worker);
  });
}

// Level i is the map that step steps[i] leaves in region regions[i], from row rows[i] on.
inline std::vector<Tap> taps_of(const std::vector<Tensor>& levels, const std::vector<Index>& steps,
                                const std::vector<Index>& regions, const std::vector<Index>& rows, Index batch) {
  STD_TORCH_CHECK(steps.size() == levels.size() && regions.size() == levels.size() && rows.size() == levels.size(),
                  "each level needs a step, a region and a row");
  std::vector<Tap> taps;
  for (std::size_t i = 0; i < levels.size(); ++i) {
    const Tensor& level = levels[i];
    check_rank(level, "a level", 4);
    const Index channels = level.size(1), height = level.size(2), width = level.size(3);
    taps.push_back({.step = steps[i], .map = {regions[i], rows[i], channels, -1}, .pixels = height * width,
                    .out = checked<float>(level, "a level", {batch, channels, height, width})});
  }
  return taps;
}

// Returns 0; or, having done nothing, the size of workspace that it needs.
inline Index cpu_network(Tensor x, Tensor steps, Tensor groups, Tensor runs, Tensor packed_weights,
                         Index result_region, Index result_row, Index result_channels, Index result_zero_points,
                         Index channels_per_word, OptionalTensor weight, OptionalTensor bias, Tensor workspace,
                         Tensor out, std::vector<Tensor> levels, std::vector<Index> level_steps,
                         std::vector<Index> level_regions, std::vector<Index> level_rows) {
  const NetworkKernels* kernels = network_kernels(channels_per_word);
  STD_TORCH_CHECK(kernels, "the instruction set in use has no kernels for ", channels_per_word, " channels in a word");
  check_rank(x, "x", 4);
  const Index packed_size = packed_weights.numel(), batch = x.size(0), workers = thread_count();
  const std::vector<Tap> taps = taps_of(levels, level_steps, level_regions, level_rows, batch);
  const Program program{
      .steps = decode_table<Step>(steps, "steps"),
      .groups = decode_table<ConvGroup>(groups, "groups"),
      .runs = decode_table<ChannelRun>(runs, "runs"),
      .packed_weights = {checked<float>(packed_weights, "packed_weights", {packed_size}), std::size_t(packed_size)},
      .result = {result_region, result_row, result_channels, result_zero_points},
      .image_channels = x.size(1),
      .micro = *kernels,
      .taps = taps};
  const Layout layout(program, x.size(2), x.size(3));
  const HeadArgs head = head_of(weight, bias, out, result_channels);
  float* result = head_output(head, out, batch, layout.result.height, layout.result.width);
  float* memory = checked<float>(workspace, "workspace", {workspace.numel()});
  if (const Index needed = network_workspace_size(program, layout, batch, workers); needed > workspace.numel())
    return needed;
  STD_TORCH_CHECK(reinterpret_cast<std::uintptr_t>(memory) % 64 == 0, "the workspace must start on a cache line");
  const float* images = checked<float>(x, "x", {batch, x.size(1), x.size(2), x.size(3)});
  run_network(program, layout, head, images, batch, workers, run_on_torch_threads, memory, result);
  return 0;
}

}  // namespace lit_shift::cpu
