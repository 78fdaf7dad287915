// Captures launches on a stream of its own; graph.h says why.
#include "graph.h"

namespace lit_shift::cuda {
namespace {

// While it lives, this thread's calls do not invalidate a capture that is open elsewhere.
struct Relaxed {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  Relaxed() { cudaThreadExchangeStreamCaptureMode(&mode); }
  ~Relaxed() { cudaThreadExchangeStreamCaptureMode(&mode); }
};

// A stream that nothing else knows, and that the default stream does not wait for.
struct Capture {
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  bool open = false;

  ~Capture() {
    if (open) cudaStreamEndCapture(stream, &graph);
    if (graph) cudaGraphDestroy(graph);
    if (stream) cudaStreamDestroy(stream);
  }
};

}  // namespace

Graph::Graph(const std::function<void(cudaStream_t)>& record) {
  const Relaxed relaxed;
  Capture capture;
  check(cudaStreamCreateWithFlags(&capture.stream, cudaStreamNonBlocking));
  check(cudaStreamBeginCapture(capture.stream, cudaStreamCaptureModeRelaxed));
  capture.open = true;
  record(capture.stream);
  capture.open = false;
  check(cudaStreamEndCapture(capture.stream, &capture.graph));
  check(cudaGraphInstantiateWithFlags(&executable_, capture.graph, 0));
}

Graph::~Graph() {
  const Relaxed relaxed;
  cudaGraphExecDestroy(executable_);
}

void Graph::replay() const { check(cudaGraphLaunch(executable_, stream())); }

}  // namespace lit_shift::cuda
