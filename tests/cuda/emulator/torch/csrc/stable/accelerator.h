// Lets ops/cuda/cuda_bindings.cpp serve CPU tensors.
#pragma once

#define DeviceGuard RealDeviceGuard
#include_next <torch/csrc/stable/accelerator.h>
#undef DeviceGuard
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

namespace emulator {
extern int guards;
int current_stream(int device, void** stream);
}  // namespace emulator

namespace torch::stable::accelerator {
struct DeviceGuard {
  explicit DeviceGuard(int) { ++emulator::guards; }
  ~DeviceGuard() { --emulator::guards; }
};
}  // namespace torch::stable::accelerator

#define aoti_torch_get_current_cuda_stream emulator::current_stream
#define CUDA CPU
