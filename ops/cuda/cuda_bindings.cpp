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
struct Call {
  static inline thread_local const Call* current = nullptr;
  const Tensor& tensor;
  torch::stable::accelerator::DeviceGuard guard;
  void* stream = nullptr;

  explicit Call(const Tensor& first) : tensor(first), guard(first.get_device_index()) {
    STD_TORCH_CHECK(aoti_torch_get_current_cuda_stream(first.get_device_index(), &stream) == 0,
                    "cannot get the current CUDA stream");
    current = this;
  }
  ~Call() { current = nullptr; }
};

void check_place(const Tensor& tensor, const char* name) {
  STD_TORCH_CHECK(tensor.device() == Call::current->tensor.device(), name,
                  " is on another device than the op's first tensor");
}

template <class Body>
void by_type(const Tensor& tensor, Body body) {
  if (tensor.scalar_type() == ScalarType::BFloat16) body(__nv_bfloat16{});
  else if (tensor.scalar_type() == ScalarType::Half) body(__half{});
  else body(float{});
}

cudaStream_t cuda::stream() { return static_cast<cudaStream_t>(Call::current->stream); }

void cuda::fail(const char* message, const char* detail) {
  throw std::runtime_error(std::string(message) + detail);
}

void cuda::refuse(const char* message) { throw std::invalid_argument(message); }

cuda::Allocation::Allocation(Index bytes) {
  const Tensor room = torch::stable::new_empty(Call::current->tensor, {bytes}, ScalarType::Byte);
  data_ = room.data_ptr(), tensor_ = new Tensor(room);
}

cuda::Allocation::~Allocation() { delete static_cast<Tensor*>(tensor_); }

}  // namespace lit_shift

#include "../shift_bindings.h"
#include "../wta_bindings.h"
#include "network/bindings.h"

STABLE_TORCH_LIBRARY_IMPL(lit_shift_kernels, CUDA, m) {
  lit_shift::bind_shift(m);
  lit_shift::bind_wta(m);
  lit_shift::cuda::network::bind(m);
}
