// Small jobs of one kind share a launch, since each would take less time than a launch does.
#pragma once

#include <vector>

#include "../instructions.cuh"

namespace lit_shift::cuda {

constexpr std::size_t kMaxJobs = 64;

template <class Job>
struct JobBatch {
  Job jobs[kMaxJobs];
  int blocks_each;

  LIT_SHIFT_DEVICE const Job& own() const { return jobs[blockIdx.x / blocks_each]; }
  // This thread's number among those of its job.
  LIT_SHIFT_DEVICE int first() const { return blockIdx.x % blocks_each * kThreads + threadIdx.x; }
};

// A job may get fewer blocks than it wants, so the kernel loops.
template <class Job>
void launch_batches(void (*kernel)(JobBatch<Job>), const std::vector<Job>& jobs, Index wanted_blocks) {
  static_assert(sizeof(JobBatch<Job>) <= 4096, "a kernel's parameters are limited to 4 KB");
  for (std::size_t first = 0; first < jobs.size(); first += kMaxJobs) {
    const std::size_t count = std::min(kMaxJobs, jobs.size() - first);
    JobBatch<Job> batch{{}, int(std::min<Index>(wanted_blocks, device_limits().multiprocessors))};
    std::copy_n(jobs.begin() + first, count, batch.jobs);
    launch<kEarly>(kernel, count * batch.blocks_each, 0, batch);
  }
}

}  // namespace lit_shift::cuda
