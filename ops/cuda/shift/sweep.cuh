// Element-wise work. A block stays in one channel, whose constants it keeps in registers, and takes
// every `parts`-th stretch of its chunks. Neighbouring blocks take neighbouring channels.
#pragma once

#include "chunks.cuh"

// These kernels hide the memory's latency by their number of threads.
#define LIT_SHIFT_SWEEP __global__ void __launch_bounds__(kThreads, 4)

namespace lit_shift::cuda {

template <class T>
struct Sweep {
  Columns<T> columns;
  int channels, parts;

  // A thread takes up to 16 chunks, or fewer if the GPU would not be full.
  Sweep(Index batch, Index count, Index pixels) : columns(batch, pixels), channels(count) {
    const Index full = 8 * kThreads * limits().multiprocessors;
    const Index each = std::clamp<Index>(columns.chunks * count / full, 1, 16);
    parts = std::clamp<Index>(ceil_div(columns.chunks, each * kThreads), 1, 1024);
  }

  Index blocks() const { return Index(channels) * parts; }
  LIT_SHIFT_DEVICE int channel() const { return blockIdx.x % channels; }
  LIT_SHIFT_DEVICE int part() const { return blockIdx.x / channels; }

  // `for (const Place place : sweep)` visits this thread's chunks.
  struct Iterator {
    const Sweep& sweep;
    unsigned chunk;

    LIT_SHIFT_DEVICE Place operator*() const { return sweep.columns[chunk]; }
    LIT_SHIFT_DEVICE void operator++() { chunk += sweep.parts * kThreads; }
    LIT_SHIFT_DEVICE bool operator!=(unsigned end) const { return chunk < end; }
  };
  LIT_SHIFT_DEVICE Iterator begin() const { return {*this, part() * kThreads + threadIdx.x}; }
  LIT_SHIFT_DEVICE unsigned end() const { return columns.chunks; }
};

}  // namespace lit_shift::cuda
