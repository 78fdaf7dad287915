// The stream and the scratch memory of the op that is running on this thread. cuda_bindings.cpp
// takes both from torch, so no kernel source includes torch.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <memory>

#include "../index.h"

namespace lit_shift::cuda {

cudaStream_t stream();

// From torch's caching allocator. It may be dropped while kernels on the stream still use it.
std::shared_ptr<void> allocate(Index bytes);

template <class T>
class Scratch {
 public:
  explicit Scratch(Index size) : data_(allocate(size * sizeof(T))) {}
  T* at(Index offset = 0) const { return static_cast<T*>(data_.get()) + offset; }

 private:
  std::shared_ptr<void> data_;
};

}  // namespace lit_shift::cuda

#define LIT_SHIFT_EACH_TYPE(macro) macro(float) macro(__nv_bfloat16) macro(__half)
