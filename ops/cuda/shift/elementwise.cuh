// The tiling of element-wise kernels on NCHW maps. A block stays in one channel, whose constants it keeps in
// registers, and takes every `parts`-th run of kThreads chunks, so a warp's loads are coalesced. Neighbouring
// blocks take neighbouring channels.
#pragma once

#include "chunks.cuh"

// These kernels hide the memory's latency by their number of threads.
#define LIT_SHIFT_ELEMENTWISE __global__ void __launch_bounds__(kThreads, 4)

namespace lit_shift::cuda {

template <class T>
struct ElementwiseLoop {
  ChannelChunks<T> columns;
  int channels, parts;

  // A thread takes up to 16 chunks, or fewer if the GPU would not be full.
  ElementwiseLoop(Index batch, Index count, Index pixels) : columns(batch, pixels), channels(count) {
    const Index full = 8 * kThreads * device_limits().multiprocessors;
    const Index each = std::clamp<Index>(columns.chunks * count / full, 1, 16);
    parts = std::clamp<Index>(ceil_div(columns.chunks, each * kThreads), 1, 1024);
  }

  Index blocks() const { return Index(channels) * parts; }
  LIT_SHIFT_DEVICE int channel() const { return blockIdx.x % channels; }
  LIT_SHIFT_DEVICE int part() const { return blockIdx.x / channels; }

  // `for (const ChunkPosition pos : loop)` visits this thread's chunks.
  struct Iterator {
    const ElementwiseLoop& loop;
    unsigned chunk;

    LIT_SHIFT_DEVICE ChunkPosition operator*() const { return loop.columns[chunk]; }
    LIT_SHIFT_DEVICE void operator++() { chunk += loop.parts * kThreads; }
    LIT_SHIFT_DEVICE bool operator!=(unsigned end) const { return chunk < end; }
  };
  LIT_SHIFT_DEVICE Iterator begin() const { return {*this, part() * kThreads + threadIdx.x}; }
  LIT_SHIFT_DEVICE unsigned end() const { return columns.chunks; }
};

}  // namespace lit_shift::cuda
