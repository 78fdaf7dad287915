// Threads, workspaces and ordered sums for the CPU kernels.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <new>
#include <vector>

#include "../shift_shapes.h"

namespace lit_shift::cpu {

Index thread_count();

inline Index worker_count(Index tasks) { return std::min(tasks, thread_count()); }

// Runs body(worker, begin, end) over fixed, even shares of [0, tasks) on torch's thread pool.
// The shares depend on the thread count alone, so results repeat bit for bit.
void parallel(Index tasks, const std::function<void(Index, Index, Index)>& body);

// Calls body(task) for each task, on all threads.
template <class Body>
void parallel_each(Index tasks, Body body) {
  parallel(tasks, [&](Index, Index begin, Index end) {
    for (Index task = begin; task < end; ++task) body(task);
  });
}

// Asks Linux to back a result that is about to be written with huge pages. The allocator returns
// large blocks to the system between steps, and faulting them in by 4 kB is slow.
void prefer_huge_pages(float* data, Index size);

// Uninitialised memory that starts on a cache line.
template <class T>
class Workspace {
 public:
  explicit Workspace(Index size) : data_(static_cast<T*>(::operator new(size * sizeof(T), kLine))) {}
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() { ::operator delete(data_, kLine); }

  T* at(Index offset = 0) const { return data_ + offset; }

 private:
  static constexpr std::align_val_t kLine{64};
  T* data_;
};

// One array of float64 sums for each worker of parallel(tasks, ...), added up in worker order.
class ThreadSums {
 public:
  ThreadSums(Index tasks, Index size) : size_(size), parts_(worker_count(tasks)) {}

  double* of(Index worker) {
    parts_[worker].resize(size_);
    return parts_[worker].data();
  }

  std::vector<double> take() {
    if (parts_.empty()) return std::vector<double>(size_);
    for (std::size_t worker = 1; worker < parts_.size(); ++worker)
      for (Index i = 0; i < size_; ++i) parts_[0][i] += parts_[worker][i];
    return std::move(parts_[0]);
  }

 private:
  Index size_;
  std::vector<std::vector<double>> parts_;
};

}  // namespace lit_shift::cpu
