// Two sums over a channel, which several blocks make in parts.
#pragma once

#include "../launch.cuh"

namespace lit_shift::cuda {

struct __align__(16) Sums {
  double first, second;
};

// [channels, parts]; or none.
struct PartialSums {
  Sums* data = nullptr;
  int parts = 0;

  LIT_SHIFT_DEVICE Sums& at(int channel, int part) const { return data[Index(channel) * parts + part]; }

  // All lanes of a warp must call it, and all get it.
  LIT_SHIFT_DEVICE Sums total(int channel) const {
    Sums sums = {};
    _Pragma("unroll 4") for (int part = threadIdx.x % kWarp; part < parts; part += kWarp) {
      const Sums own = at(channel, part);
      sums.first += own.first, sums.second += own.second;
    }
    return {across_lanes(sums.first), across_lanes(sums.second)};
  }
};

// Owns their memory.
struct SumsWorkspace {
  Scratch<Sums> room;
  PartialSums sums;

  SumsWorkspace(Index channels, int parts) : room(channels * parts), sums{parts ? room.at() : nullptr, parts} {}
};

}  // namespace lit_shift::cuda
