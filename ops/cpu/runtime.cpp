// Ties the kernels to torch's thread pool and to the processor's instruction set.
#include "runtime.h"

#include <optional>
#include <stdexcept>

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "isa.h"
#include "micro/micro.h"

namespace lit_shift::cpu {
namespace {

bool has_bfloat16() { return network_kernels(2); }

}  // namespace

const MicroKernels& micro() {
#if defined(__x86_64__)
  if constexpr (LIT_SHIFT_BUILDS(kAvx512))
    if (current_isa() == kAvx512) return avx512::kMicro;
  if constexpr (LIT_SHIFT_BUILDS(kAvx2))
    if (current_isa() == kAvx2) return avx2::kMicro;
#endif
  if constexpr (LIT_SHIFT_BUILDS(kBaseline)) return baseline::kMicro;
  throw std::logic_error("this build lacks the instruction set in use");
}

const MicroKernels& micro([[maybe_unused]] const BlockShape& shape) {
#if defined(__x86_64__) && LIT_SHIFT_BUILDS(2)
  // Zen's dot product doubles the rate of multiply-adds. It has not been shown to pay on other makers' cores.
  if (shape.bfloat16 && has_bfloat16() && __builtin_cpu_is("amd")) {
    static const MicroKernels rounding = avx512_bf16::rounding_micro();
    return rounding;
  }
#endif
  return micro();
}

float* thread_scratch(Index slot, Index size) {
  thread_local struct {
    std::optional<Workspace<float>> memory;
    Index size = -1;
  } slots[3];
  auto& own = slots[slot];
  if (own.size < size) own.size = -1, own.memory.emplace(size), own.size = size;
  return own.memory->at();
}

Index thread_count() { return torch::stable::get_num_threads(); }

void prefer_huge_pages([[maybe_unused]] float* data, [[maybe_unused]] Index size) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t kHuge = 2 << 20;
  const auto begin = (reinterpret_cast<std::uintptr_t>(data) + kHuge - 1) & ~(kHuge - 1);
  const auto end = reinterpret_cast<std::uintptr_t>(data + size) & ~(kHuge - 1);
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

void parallel(Index tasks, const std::function<void(Index, Index, Index)>& body) {
  const Index workers = worker_count(tasks);
  torch::stable::parallel_for(0, workers, 1, [&](Index first, Index last) {
    for (Index w = first; w < last; ++w) body(w, tasks * w / workers, tasks * (w + 1) / workers);
  });
}

STABLE_TORCH_LIBRARY_IMPL(lit_shift_kernels, CompositeExplicitAutograd, m) {
  m.impl("best_isa", TORCH_BOX(&best_isa));
  m.impl("current_isa", TORCH_BOX(&current_isa));
  m.impl("has_bfloat16", TORCH_BOX(&has_bfloat16));
  m.impl("select_isa", TORCH_BOX(&select_isa));
}

}  // namespace lit_shift::cpu
