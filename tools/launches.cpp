// Preloaded in place of parts of the CUDA runtime, it lets a real build run its host code without a
// GPU. Nothing is launched: each launch's kernel, grid, block and shared memory go to a file.
#include <cuda_runtime_api.h>

#include <cstdio>
#include <unordered_map>

namespace {

std::unordered_map<const void*, const char*>& names() {
  static std::unordered_map<const void*, const char*> by_host_function;
  return by_host_function;
}

std::FILE* record;
int multiprocessors, architecture, shared_bytes;

unsigned volume(dim3 size) { return size.x * size.y * size.z; }

}  // namespace

extern "C" {

void describe_gpu(int gpu_multiprocessors, int gpu_architecture, int gpu_shared_bytes) {
  multiprocessors = gpu_multiprocessors, architecture = gpu_architecture;
  shared_bytes = gpu_shared_bytes;
}

void record_launches(const char* path) { record = std::fopen(path, "w"); }

void __cudaRegisterFunction(void**, const char* host_function, char*, const char* name, ...) {
  names()[host_function] = name;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void**) {
  if (!record) return cudaSuccess;
  std::fprintf(record, "%s %u %u %zu\n", names().at(kernel), volume(config->gridDim),
               volume(config->blockDim), config->dynamicSmemBytes);
  std::fflush(record);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount: *value = multiprocessors; break;
    case cudaDevAttrComputeCapabilityMajor: *value = architecture / 10; break;
    case cudaDevAttrComputeCapabilityMinor: *value = architecture % 10; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = shared_bytes; break;
    default: return cudaErrorNotSupported;
  }
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = architecture;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t) { return cudaSuccess; }

// What the bindings ask of torch about the GPU.
int aoti_torch_create_device_guard(int, void** guard) { return *guard = nullptr, 0; }
int aoti_torch_delete_device_guard(void*) { return 0; }
int aoti_torch_get_current_cuda_stream(int, void** stream) { return *stream = nullptr, 0; }

}  // extern "C"
