// Two sums over a channel, which several blocks make in parts.
#pragma once

#include "../launch.cuh"

namespace lit_shift::cuda {

struct __align__(16) SumPair {
  double first, second;
};

// [channels, parts]; or none.
struct PartialSums {
  SumPair* data = nullptr;
  int parts = 0;

  LIT_SHIFT_DEVICE SumPair& at(int channel, int part) const { return data[Index(channel) * parts + part]; }

  // All lanes of a warp must call it, and all get it.
  LIT_SHIFT_DEVICE SumPair total(int channel) const {
    SumPair sums = {};
    _Pragma("unroll 4") for (int part = threadIdx.x % kWarp; part < parts; part += kWarp) {
      const SumPair own = at(channel, part);
      sums.first += own.first, sums.second += own.second;
    }
    return {warp_reduce(sums.first), warp_reduce(sums.second)};
  }
};

// Owns their memory.
struct SumsWorkspace {
  Workspace<SumPair> workspace;
  PartialSums sums;

  SumsWorkspace(Index channels, int parts)
      : workspace(channels * parts), sums{parts ? workspace.at() : nullptr, parts} {}
};

}  // namespace lit_shift::cuda
