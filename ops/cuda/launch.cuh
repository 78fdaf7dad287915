// Launches, shared memory, conversions and sums across a block. Every block has kThreads threads,
// and every sum has a fixed order, so results repeat bit for bit.
#pragma once

#include <algorithm>
#include <type_traits>

#include "runtime.h"

#define LIT_SHIFT_DEVICE __device__ __forceinline__
// Two blocks to a multiprocessor allow 128 registers; left to guess, the assembler spills.
#define LIT_SHIFT_KERNEL __global__ void __launch_bounds__(kThreads, 2)
#define LIT_SHIFT_UNROLL _Pragma("unroll")

extern __shared__ __align__(128) unsigned char lit_shift_shared_memory[];

namespace lit_shift::cuda {

constexpr int kThreads = 256, kWarp = 32, kWarps = kThreads / kWarp;
constexpr Index kMaxSharedBytes = 48 << 10;  // on any GPU; `DeviceLimits` has this one's

// Of the current GPU.
struct DeviceLimits {
  int multiprocessors, architecture;  // 75 for sm_75
  int shared_bytes;                   // for one block: 64 KB on sm_75, and at least 99 KB later
};

inline DeviceLimits device_limits() {
  int device;
  check(cudaGetDevice(&device));
  const auto get = [&](cudaDeviceAttr attribute) {
    int value;
    check(cudaDeviceGetAttribute(&value, attribute, device));
    return value;
  };
  return {get(cudaDevAttrMultiProcessorCount),
          10 * get(cudaDevAttrComputeCapabilityMajor) + get(cudaDevAttrComputeCapabilityMinor),
          get(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
}

// From sm_90, a kernel that is launched kEarly may start once each block of the previous one has called
// `start_next_kernel`. All its threads call `wait_for_previous_kernel` before they touch what others do.
constexpr bool kEarly = true;

template <bool kStartsEarly = false, class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Index blocks, Index shared_bytes, Arguments... arguments) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) fail("the input needs more than 2^31 thread blocks");
  // Always the GPU's limit, so that threads which launch one kernel cannot lower it for each other.
  if (shared_bytes > kMaxSharedBytes)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               device_limits().shared_bytes));
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks), config.blockDim = dim3(kThreads);
  config.dynamicSmemBytes = shared_bytes, config.stream = stream();
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  if constexpr (kStartsEarly) {
    cudaFuncAttributes built;  // a new GPU may be running an older one's code, which does not wait
    check(cudaFuncGetAttributes(&built, kernel));
    early.val.programmaticStreamSerializationAllowed = 1;
    config.attrs = &early, config.numAttrs = built.ptxVersion >= 90;
  }
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <class T>
void zero(T* data, Index size) {
  if (size) check(cudaMemsetAsync(data, 0, size * sizeof(T), stream()));
}

template <class Layout>
LIT_SHIFT_DEVICE Layout& shared() {
  return *reinterpret_cast<Layout*>(lit_shift_shared_memory);
}

LIT_SHIFT_DEVICE Index thread_index() { return Index(blockIdx.x) * kThreads + threadIdx.x; }

LIT_SHIFT_DEVICE float to_float(float x) { return x; }
LIT_SHIFT_DEVICE float to_float(__nv_bfloat16 x) { return __bfloat162float(x); }
LIT_SHIFT_DEVICE float to_float(__half x) { return __half2float(x); }

template <class T>
LIT_SHIFT_DEVICE T from_float(float x) {
  if constexpr (std::is_same_v<T, __nv_bfloat16>) return __float2bfloat16(x);
  else if constexpr (std::is_same_v<T, __half>) return __float2half(x);
  else return x;
}

// Both let NaN through, as torch's ReLU and its gradient do.
LIT_SHIFT_DEVICE float relu(float x) { return x < 0 ? 0 : x; }
LIT_SHIFT_DEVICE float relu_backward(float x, float relu_out) { return relu_out <= 0 ? 0 : x; }

struct Add {
  template <class T>
  LIT_SHIFT_DEVICE T operator()(T a, T b) const { return a + b; }
};

// Over each aligned group of kWidth lanes. All lanes of the warp must call it, and all get it.
template <int kWidth = kWarp, class T, class Op = Add>
LIT_SHIFT_DEVICE T warp_reduce(T x, Op op = {}) {
  LIT_SHIFT_UNROLL for (int step = kWidth / 2; step; step /= 2) {
    x = op(x, __shfl_xor_sync(0xffffffff, x, step));
  }
  return x;
}

// The same over the block. It takes the first kReduceBytes of shared memory.
constexpr Index kReduceBytes = kWarps * sizeof(double);

template <class T, class Op = Add>
LIT_SHIFT_DEVICE T block_reduce(T x, Op op = {}) {
  auto& parts = shared<T[kWarps]>();
  x = warp_reduce(x, op);
  if (threadIdx.x % kWarp == 0) parts[threadIdx.x / kWarp] = x;
  __syncthreads();
  x = parts[0];
  LIT_SHIFT_UNROLL for (int warp = 1; warp < kWarps; ++warp) x = op(x, parts[warp]);
  __syncthreads();
  return x;
}

}  // namespace lit_shift::cuda
