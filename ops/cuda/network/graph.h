// Launches, recorded once and replayed on any stream.
//
// torch's CUDAGraph is not used. It captures on a stream from a pool that other threads draw from, holds
// the random generator while it does, and frees that stream's cuBLAS workspace when it is dropped, which
// other graphs may still use.
#pragma once

#include <functional>

#include "../runtime.h"

namespace lit_shift::cuda {

class Graph {
 public:
  // `record` must launch on the stream that it is given, and allocate nothing. Nothing runs or waits.
  explicit Graph(const std::function<void(cudaStream_t)>& record);
  Graph(const Graph&) = delete;
  // A replay that is under way still completes.
  ~Graph();

  void replay() const;

 private:
  cudaGraphExec_t executable_ = nullptr;
};

}  // namespace lit_shift::cuda
