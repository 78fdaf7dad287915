// Stream capture and graphs. A graph keeps its launches' arguments, so the sanitizer sees a replay
// that uses freed memory.
#include <map>
#include <vector>

#include "cuda_runtime.h"

struct Stream {};

struct RecordedGraph {
  struct Node {
    cudaLaunchConfig_t config;
    const void* kernel;
    std::function<void()> thread;
  };
  std::vector<Node> nodes;
};

namespace {
std::map<cudaStream_t, RecordedGraph> capturing;
}

std::size_t emulator::waits;

cudaError_t emulator::launch(const cudaLaunchConfig_t& config, const void* kernel,
                             const std::function<void()>& thread) {
  if (const auto open = capturing.find(config.stream); open != capturing.end())
    return open->second.nodes.push_back({config, kernel, thread}), cudaSuccess;
  waits = 0;
  const cudaError_t status = run(config, kernel, thread);
  if (status == cudaSuccess && config.numAttrs && waits != std::size_t(config.gridDim.x) * config.blockDim.x)
    fail("each thread of a kernel that starts early must wait once for the previous one");
  return status;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return *stream = new Stream, cudaSuccess; }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return delete stream, cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  return capturing[stream] = {}, cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return *graph = new RecordedGraph(capturing.extract(stream).mapped()), cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  return *executable = new RecordedGraph(*graph), cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  for (auto [config, kernel, thread] : executable->nodes) {
    config.stream = stream;
    if (const cudaError_t status = emulator::launch(config, kernel, thread); status != cudaSuccess) return status;
  }
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return cudaGraphDestroy(executable); }
