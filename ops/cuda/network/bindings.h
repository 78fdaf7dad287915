// The whole-network ops of a GPU. `maps` and `steps` are on the host, and the workspace's type is the
// one in which the network computes.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "../../tensors.h"
#include "graph.h"
#include "kernels.h"

namespace lit_shift::cuda::network {

template <class Row>
std::span<const Row> host_table(const Tensor& tensor, const char* name) {
  constexpr Index kColumns = sizeof(Row) / sizeof(Index);
  STD_TORCH_CHECK(tensor.is_cpu() && tensor.scalar_type() == ScalarType::Long && tensor.dim() == 2 &&
                      tensor.size(1) == kColumns && tensor.is_contiguous(),
                  name, " must be a contiguous int64 table of ", kColumns, " columns on the CPU");
  return {static_cast<const Row*>(tensor.data_ptr()), std::size_t(tensor.size(0))};
}

template <class T>
T* aligned(const Tensor& tensor, const char* name, Index size) {
  T* data = checked<T>(tensor, name, {size});
  STD_TORCH_CHECK(reinterpret_cast<std::uintptr_t>(data) % kChunkBytes == 0, name, " must be aligned to ",
                  kChunkBytes, " bytes");
  return data;
}

inline Layout layout_of(const Tensor& x, const Tensor& maps, const Tensor& steps, const Tensor& constants) {
  check_rank(x, "x", 4);
  const Index words = constants.numel();
  return {{host_table<MapSpec>(maps, "maps"), host_table<Step>(steps, "steps"),
           {aligned<int>(constants, "constants", words), std::size_t(words)}},
          {x.size(0), x.size(1), x.size(2), x.size(3)}};
}

// The maps are followed by the last one's means, as float32.
inline Index result_channels(const Layout& layout) {
  return layout.program.maps[layout.program.steps.back().target].channels;
}

inline Index workspace_size(const Layout& layout) {
  return layout.size() + 2 * layout.images.batch * result_channels(layout);
}

// A graph keeps the tensors whose addresses it holds.
struct Recording {
  Tensor constants, workspace;
  Images images;
  Graph graph;
};

struct Recordings {
  std::mutex lock;
  std::map<Index, std::shared_ptr<const Recording>> by_number;
  Index last = 0;

  // Never destroyed: at exit, CUDA and torch's allocator may have gone first.
  static Recordings& all() {
    static auto* recordings = new Recordings;
    return *recordings;
  }

  std::shared_ptr<const Recording> find(Index number) {
    const std::lock_guard guard(lock);
    const auto found = by_number.find(number);
    STD_TORCH_CHECK(found != by_number.end(), "there is no graph ", number);
    return found->second;
  }
};

inline Index folded_workspace_size(Tensor x, Tensor maps, Tensor steps, Tensor constants) {
  const Call call(x);
  return workspace_size(layout_of(x, maps, steps, constants));
}

// Returns the number of a graph of the blocks, which is not 0.
inline Index folded_capture(Tensor x, Tensor maps, Tensor steps, Tensor constants, bool tf32, Tensor workspace) {
  Call call(x);
  const Layout layout = layout_of(x, maps, steps, constants);
  const auto record = [&](cudaStream_t stream) {
    call.stream = stream;
    by_type(workspace, [&]<class T>(T) {
      blocks(layout, tf32, aligned<T>(workspace, "workspace", workspace_size(layout)));
    });
  };
  std::shared_ptr<const Recording> made(new Recording{constants, workspace, layout.images, Graph(record)});
  Recordings& all = Recordings::all();
  const std::lock_guard guard(all.lock);
  return all.by_number.emplace(++all.last, std::move(made)).first->first;
}

inline void folded_release(Tensor workspace, Index graph) {
  const Call call(workspace);
  Recordings& all = Recordings::all();
  const auto recording = all.find(graph);  // it is dropped after the lock
  const std::lock_guard guard(all.lock);
  all.by_number.erase(graph);
}

// With a `graph` of 0, the blocks are launched one by one.
inline void folded_network(Tensor x, Tensor maps, Tensor steps, Tensor constants, bool tf32, Tensor workspace,
                           Index graph, OptionalTensor weight, OptionalTensor bias, Tensor out) {
  const Call call(x);
  const Layout layout = layout_of(x, maps, steps, constants);
  const auto [batch, in_chans, height, width] = layout.images;
  const float* images = checked<float>(x, "x", {batch, in_chans, height, width});
  const Index channels = result_channels(layout), classes = weight && weight->dim() ? weight->size(0) : channels;
  const Ending ending{weight || out.dim() == 2, classes, checked<float>(weight, "weight", {classes, channels}),
                      checked<float>(bias, "bias", {classes})};
  const Plane last = layout.plane(layout.program.maps[layout.program.steps.back().target]);
  float* result = ending.averages ? checked<float>(out, "out", {batch, classes})
                                  : checked<float>(out, "out", {batch, channels, last.height, last.width});
  const auto recording = graph ? Recordings::all().find(graph) : nullptr;
  STD_TORCH_CHECK(!recording || (recording->workspace.data_ptr() == workspace.data_ptr() &&
                                 recording->constants.data_ptr() == constants.data_ptr() &&
                                 recording->images == layout.images),
                  "graph ", graph, " was captured for another program, workspace or shape");
  by_type(workspace, [&]<class T>(T) {
    T* data = aligned<T>(workspace, "workspace", workspace_size(layout));
    stem(layout, images, data);
    if (recording) recording->graph.replay();
    else blocks(layout, tf32, data);
    finish(layout, ending, data, reinterpret_cast<float*>(data + layout.size()), result);
  });
}

template <class Library>
void bind(Library& m) {
  m.impl("folded_workspace_size", TORCH_BOX(&folded_workspace_size));
  m.impl("folded_capture", TORCH_BOX(&folded_capture));
  m.impl("folded_release", TORCH_BOX(&folded_release));
  m.impl("folded_network", TORCH_BOX(&folded_network));
}

}  // namespace lit_shift::cuda::network
