// The whole-network ops of a GPU. `maps` and `steps` are on the host, and the workspace's type is the
// one in which the network computes.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "../../network_bindings.h"
#include "graph.h"
#include "kernels.h"

namespace lit_shift::cuda::network {

inline Encoded encode_cuda_map(Index region, Index first, Index channels, Index pitch, Index level,
                               Index max_move) {
  return encode(MapSpec{.region = region, .first = first, .channels = channels, .pitch = pitch, .level = level,
                        .max_move = max_move});
}

inline Encoded encode_cuda_step(Index kind, Index source, Index target, Index offset, Index groups,
                                Index depth_steps, Index units, Index shortcut, Index shortcut_column,
                                Index concat_columns, Index relu) {
  return encode(Step{.kind = kind, .source = source, .target = target, .offset = offset, .groups = groups,
                     .depth_steps = depth_steps, .units = units, .shortcut = shortcut,
                     .shortcut_column = shortcut_column, .concat_columns = concat_columns, .relu = relu});
}

inline Encoded encode_cuda_read(Index column, Index dy, Index dx) {
  STD_TORCH_CHECK(column == int(column) && dy == short(dy) && dx == short(dx), "the read of column ", column,
                  " moved by (", dy, ", ", dx, ") is out of range");
  return encode(ShiftedRead{.column = int(column), .dy = short(dy), .dx = short(dx)});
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
  return {{decode_table<MapSpec>(maps, "maps"), decode_table<Step>(steps, "steps"),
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
struct CapturedGraph {
  Tensor constants, workspace;
  Images images;
  Graph graph;
};

struct GraphRegistry {
  std::mutex lock;
  std::map<Index, std::shared_ptr<const CapturedGraph>> by_number;
  Index last = 0;

  // Never destroyed: at exit, CUDA and torch's allocator may have gone first.
  static GraphRegistry& all() {
    static auto* registry = new GraphRegistry;
    return *registry;
  }

  std::shared_ptr<const CapturedGraph> find(Index number) {
    const std::lock_guard guard(lock);
    const auto found = by_number.find(number);
    STD_TORCH_CHECK(found != by_number.end(), "there is no graph ", number);
    return found->second;
  }
};

inline Index cuda_network_workspace_size(Tensor x, Tensor maps, Tensor steps, Tensor constants) {
  const OpScope scope(x);
  return workspace_size(layout_of(x, maps, steps, constants));
}

// Returns the number of a graph of the blocks, which is not 0.
inline Index cuda_network_capture(Tensor x, Tensor maps, Tensor steps, Tensor constants, bool tf32, Tensor workspace) {
  OpScope scope(x);
  const Layout layout = layout_of(x, maps, steps, constants);
  const auto record = [&](cudaStream_t stream) {
    scope.stream = stream;
    dispatch_dtype(workspace, [&]<class T>(T) {
      blocks(layout, tf32, aligned<T>(workspace, "workspace", workspace_size(layout)));
    });
  };
  std::shared_ptr<const CapturedGraph> made(new CapturedGraph{constants, workspace, layout.images, Graph(record)});
  GraphRegistry& all = GraphRegistry::all();
  const std::lock_guard guard(all.lock);
  return all.by_number.emplace(++all.last, std::move(made)).first->first;
}

inline void cuda_network_release(Tensor workspace, Index graph) {
  const OpScope scope(workspace);
  GraphRegistry& all = GraphRegistry::all();
  const auto captured = all.find(graph);  // it is dropped after the lock
  const std::lock_guard guard(all.lock);
  all.by_number.erase(graph);
}

// With a `graph` of 0, the blocks are launched one by one.
inline void cuda_network(Tensor x, Tensor maps, Tensor steps, Tensor constants, bool tf32, Tensor workspace,
                         Index graph, OptionalTensor weight, OptionalTensor bias, Tensor out) {
  const OpScope scope(x);
  const Layout layout = layout_of(x, maps, steps, constants);
  const auto [batch, in_chans, height, width] = layout.images;
  const float* images = checked<float>(x, "x", {batch, in_chans, height, width});
  const HeadArgs head = head_of(weight, bias, out, result_channels(layout));
  const Plane last = layout.plane(layout.program.maps[layout.program.steps.back().target]);
  float* result = head_output(head, out, batch, last.height, last.width);
  const auto captured = graph ? GraphRegistry::all().find(graph) : nullptr;
  STD_TORCH_CHECK(!captured || (captured->workspace.data_ptr() == workspace.data_ptr() &&
                                captured->constants.data_ptr() == constants.data_ptr() &&
                                captured->images == layout.images),
                  "graph ", graph, " was captured for another program, workspace or shape");
  dispatch_dtype(workspace, [&]<class T>(T) {
    T* data = aligned<T>(workspace, "workspace", workspace_size(layout));
    stem(layout, images, data);
    if (captured) captured->graph.replay();
    else blocks(layout, tf32, data);
    apply_head(layout, head, data, reinterpret_cast<float*>(data + layout.size()), result);
  });
}

template <class Library>
void bind(Library& m) {
  m.impl("cuda_network_workspace_size", TORCH_BOX(&cuda_network_workspace_size));
  m.impl("cuda_network_capture", TORCH_BOX(&cuda_network_capture));
  m.impl("cuda_network_release", TORCH_BOX(&cuda_network_release));
  m.impl("cuda_network", TORCH_BOX(&cuda_network));
}

}  // namespace lit_shift::cuda::network
