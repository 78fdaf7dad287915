// The stream and the workspaces of the op that is running on this thread. cuda_bindings.cpp
// takes both from torch, so no kernel source includes torch.
//
// nvcc parses a source five times for three architectures, so <memory> and <string> would take longer
// than most files' kernels do. They stay in cuda_bindings.cpp too.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "../index.h"

namespace lit_shift::cuda {

cudaStream_t stream();

// These throw std::runtime_error and std::invalid_argument.
[[noreturn]] void fail(const char* message, const char* detail = "");
[[noreturn]] void fail_argument(const char* message);

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears it, or torch's next launch would report it again
  fail("lit_shift's CUDA kernels: ", cudaGetErrorString(status));
}

// From torch's caching allocator. It may be dropped while kernels on the stream still use it.
class Allocation {
 public:
  explicit Allocation(Index bytes);
  Allocation(Allocation&& other) noexcept : data_(other.data_), tensor_(other.tensor_) {
    other.tensor_ = nullptr;
  }
  ~Allocation();
  void* data() const { return data_; }

 private:
  void *data_, *tensor_;
};

template <class T>
class Workspace {
 public:
  explicit Workspace(Index size) : memory_(size * sizeof(T)) {}
  T* at(Index offset = 0) const { return static_cast<T*>(memory_.data()) + offset; }

 private:
  Allocation memory_;
};

}  // namespace lit_shift::cuda

#define LIT_SHIFT_EACH_TYPE(macro) macro(float) macro(__nv_bfloat16) macro(__half)
