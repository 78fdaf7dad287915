// Registers the CUDA kernels. tensors.h lists what the shared bindings need of a device.
#define USE_CUDA
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>

#include <stdexcept>
#include <string>

#include "../tensors.h"
#include "shift/kernels.h"
#include "wta/kernels.h"

namespace lit_shift {

namespace device = cuda;
constexpr bool kOnHost = false;

template <>
inline constexpr ScalarType kScalarType<__nv_bfloat16> = ScalarType::BFloat16;
template <>
inline constexpr ScalarType kScalarType<__half> = ScalarType::Half;

// Makes the tensor's device current, and launches go to torch's current stream on it.
struct OpScope {
  static inline thread_local const OpScope* current = nullptr;
  const Tensor& tensor;
  torch::stable::accelerator::DeviceGuard guard;
  void* stream = nullptr;

  explicit OpScope(const Tensor& first) : tensor(first), guard(first.get_device_index()) {
    STD_TORCH_CHECK(aoti_torch_get_current_cuda_stream(first.get_device_index(), &stream) == 0,
                    "cannot get the current CUDA stream");
    current = this;
  }
  ~OpScope() { current = nullptr; }
};

void check_device(const Tensor& tensor, const char* name) {
  STD_TORCH_CHECK(tensor.device() == OpScope::current->tensor.device(), name,
                  " is on another device than the op's first tensor");
}

template <class Body>
void dispatch_dtype(const Tensor& tensor, Body body) {
  if (tensor.scalar_type() == ScalarType::BFloat16) body(__nv_bfloat16{});
  else if (tensor.scalar_type() == ScalarType::Half) body(__half{});
  else body(float{});
}

cudaStream_t cuda::stream() { return static_cast<cudaStream_t>(OpScope::current->stream); }

void cuda::fail(const char* message, const char* detail) {
  throw std::runtime_error(std::string(message) + detail);
}

void cuda::fail_argument(const char* message) { throw std::invalid_argument(message); }

cuda::Allocation::Allocation(Index bytes) {
  const Tensor memory = torch::stable::new_empty(OpScope::current->tensor, {bytes}, ScalarType::Byte);
  data_ = memory.data_ptr(), tensor_ = new Tensor(memory);
}

cuda::Allocation::~Allocation() { delete static_cast<Tensor*>(tensor_); }

}  // namespace lit_shift

#include "../shift_bindings.h"
#include "../wta_bindings.h"
#include "../search_bindings.h"
#include "network/bindings.h"
#include "shift/plan.h"

STABLE_TORCH_LIBRARY_IMPL(lit_shift_kernels, CUDA, m) {
  lit_shift::bind_shift(m);
  lit_shift::bind_wta(m);
  lit_shift::bind_search(m);
  lit_shift::cuda::network::bind(m);
}

// These take no tensor, so no device chooses them.
STABLE_TORCH_LIBRARY_IMPL(lit_shift_kernels, CompositeExplicitAutograd, m) {
  using namespace lit_shift::cuda;
  m.impl("plan_shift", TORCH_BOX(&plan_shift));
  m.impl("encode_cuda_map", TORCH_BOX(&network::encode_cuda_map));
  m.impl("encode_cuda_step", TORCH_BOX(&network::encode_cuda_step));
  m.impl("encode_cuda_read", TORCH_BOX(&network::encode_cuda_read));
}
