// Asks the processor what it has, and picks the tables of inference's micro-kernels. Free of torch.
#include "isa.h"

#include <atomic>
#include <stdexcept>
#include <string>
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "micro/network.h"

namespace lit_shift::cpu {

Index best_isa() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return kBaseline;
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return wide ? kAvx512 : kAvx2;
#else
  return kBaseline;
#endif
}

namespace {

std::atomic<Index> isa{best_isa()};

const NetworkKernels* int8_kernels() {
#if defined(__x86_64__)
  if constexpr (LIT_SHIFT_BUILDS(kAvx512))
    if (isa == kAvx512 && __builtin_cpu_supports("avx512vnni")) return &int8_vnni::kNetwork;
  if (isa >= kAvx2) return &int8_avx2::kNetwork;
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
  return &int8_dotprod::kNetwork;
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) return &int8_dotprod::kNetwork;
#endif
  if constexpr (LIT_SHIFT_BUILDS(kBaseline)) return &int8_baseline::kNetwork;
  return nullptr;
}

}  // namespace

Index current_isa() { return isa; }

void select_isa(Index wanted) {
  if (wanted < 0 || wanted > best_isa())
    throw std::runtime_error("this processor lacks instruction set number " + std::to_string(wanted));
  if (!LIT_SHIFT_BUILDS(wanted))
    throw std::runtime_error("this build lacks instruction set number " + std::to_string(wanted) +
                             "; `lit-shift doctor` builds all");
  isa = wanted;
}

const NetworkKernels* network_kernels(Index channels_per_word) {
  if (channels_per_word == 4) return int8_kernels();
  const bool bfloat16 = channels_per_word == 2;
  if (!bfloat16 && channels_per_word != 1) return nullptr;
#if defined(__x86_64__)
  if constexpr (LIT_SHIFT_BUILDS(kAvx512)) {
    if (isa == kAvx512 && !bfloat16) return &avx512::kNetwork;
    if (isa == kAvx512 && __builtin_cpu_supports("avx512bf16")) return &avx512_bf16::kNetwork;
  }
  if constexpr (LIT_SHIFT_BUILDS(kAvx2))
    if (isa == kAvx2 && !bfloat16) return &avx2::kNetwork;
#endif
  if constexpr (LIT_SHIFT_BUILDS(kBaseline))
    if (!bfloat16) return &baseline::kNetwork;
  return nullptr;
}

}  // namespace lit_shift::cpu
