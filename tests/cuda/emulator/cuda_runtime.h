// Runs CUDA kernels on the CPU, for tests. This folder comes first on the include path and stands in
// for the toolkit's headers, so the sources in ops/cuda/ compile as they are.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <tuple>

#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __syncthreads() emulator::block_barrier(__FILE__, __LINE__)

struct dim3 {
  unsigned x;
  dim3(unsigned size = 1) : x(size) {}
};
extern dim3 threadIdx, blockIdx;

using cudaStream_t = struct Stream*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  std::size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace emulator {
[[noreturn]] void fail(const char* what);
cudaError_t run(const cudaLaunchConfig_t&, const std::function<void()>& thread);
void check_stream(cudaStream_t);
void block_barrier(const char* file, int line);
std::uint64_t exchange(std::uint64_t value, int lane_mask);
}  // namespace emulator

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  const std::tuple<Parameters...> copies(arguments...);
  return emulator::run(*config, [&] { std::apply(kernel, copies); });
}

inline cudaError_t cudaMemsetAsync(void* data, int value, std::size_t bytes, cudaStream_t stream) {
  emulator::check_stream(stream);
  std::memset(data, value, bytes);
  return cudaSuccess;
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int lane_mask) {
  if (lanes != 0xffffffff) emulator::fail("only whole warps shuffle");
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = emulator::exchange(bits, lane_mask);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// Threads run one at a time.
template <class T>
T atomicAdd(T* place, T value) {
  return (*place += value) - value;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const std::uint64_t bytes = std::uint64_t(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

template <class T>
T min(T a, T b) { return b < a ? b : a; }
template <class T>
T max(T a, T b) { return a < b ? b : a; }
