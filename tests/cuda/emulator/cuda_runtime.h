// Runs CUDA kernels on the CPU, for tests. This folder comes first on the include path and stands in
// for the toolkit's headers, so the sources in ops/cuda/ compile as they are.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <tuple>

#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define __host__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __syncthreads() emulator::block_barrier(__FILE__, __LINE__)

struct dim3 {
  unsigned x;
  dim3(unsigned size = 1) : x(size) {}
};
extern dim3 threadIdx, blockIdx, gridDim;

struct alignas(8) float2 {
  float x, y;
};

using cudaStream_t = struct Stream*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };

enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrMaxSharedMemoryPerBlockOptin
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

enum cudaLaunchAttributeID { cudaLaunchAttributeProgrammaticStreamSerialization };

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    int programmaticStreamSerializationAllowed;
  } val;
};

struct cudaFuncAttributes {
  int ptxVersion;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  std::size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

// graphs.cpp has these.
using cudaGraph_t = struct RecordedGraph*;
using cudaGraphExec_t = cudaGraph_t;
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };
constexpr unsigned cudaStreamNonBlocking = 1;
cudaError_t cudaStreamCreateWithFlags(cudaStream_t*, unsigned flags);
cudaError_t cudaStreamDestroy(cudaStream_t);
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*);
cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode);
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t*);
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t*, cudaGraph_t, unsigned long long flags);
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t);
cudaError_t cudaGraphDestroy(cudaGraph_t);
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t);

namespace emulator {
[[noreturn]] void fail(const char* what);
extern int architecture;
int attribute(cudaDeviceAttr);
cudaError_t allow_shared(const void* kernel, int bytes);
cudaError_t run(const cudaLaunchConfig_t&, const void* kernel, const std::function<void()>& thread);
// Runs it, or records it if the stream is capturing.
cudaError_t launch(const cudaLaunchConfig_t&, const void* kernel, const std::function<void()>& thread);
extern std::size_t waits;  // for the previous kernel
void check_stream(cudaStream_t);
void block_barrier(const char* file, int line);

// Every lane of the warp offers some words, and sees all 32 offers until its next warp operation.
struct Offer {
  unsigned words[8];
};
const Offer* exchange(const Offer&);
}  // namespace emulator

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }

inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return *value = emulator::attribute(attribute), cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return emulator::allow_shared(reinterpret_cast<const void*>(kernel), bytes);
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel*) {
  return *attributes = {emulator::architecture}, cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  const std::tuple<Parameters...> copies(arguments...);
  return emulator::launch(*config, reinterpret_cast<const void*>(kernel), [=] { std::apply(kernel, copies); });
}

inline cudaError_t cudaMemsetAsync(void* data, int value, std::size_t bytes, cudaStream_t stream) {
  emulator::check_stream(stream);
  std::memset(data, value, bytes);
  return cudaSuccess;
}

template <class T>
T __shfl_sync(unsigned lanes, T value, int lane) {
  if (lanes != 0xffffffff) emulator::fail("only whole warps shuffle");
  emulator::Offer offer;
  std::memcpy(&offer, &value, sizeof value);
  std::memcpy(&value, emulator::exchange(offer) + lane % 32, sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int lane_mask) {
  return __shfl_sync(lanes, value, threadIdx.x ^ lane_mask);
}

inline void __syncwarp() { emulator::exchange({}); }

inline unsigned __ballot_sync(unsigned lanes, bool vote) {
  if (lanes != 0xffffffff) emulator::fail("only whole warps vote");
  const emulator::Offer* votes = emulator::exchange({{vote}});
  unsigned all = 0;
  for (int lane = 0; lane < 32; ++lane) all |= votes[lane].words[0] << lane;
  return all;
}

inline bool __any_sync(unsigned lanes, bool vote) { return __ballot_sync(lanes, vote); }

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return std::uint64_t(a) * b >> 32; }

inline int __ffs(unsigned bits) { return bits ? std::countr_zero(bits) + 1 : 0; }

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return (std::uint64_t(high) << 32 | low) << shift % 32 >> 32;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (std::uint64_t(high) << 32 | low) >> shift % 32;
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
