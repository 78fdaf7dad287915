// Workers that go through phases together, inside one parallel region.
//
// A worker takes its own share of a phase's tasks, then what is left of the others', and then waits
// for the tasks in progress. It never waits for a worker as such, so a pool that starts its workers
// late, or one after another, cannot make it hang.
#pragma once

#include <atomic>
#include <new>
#include <thread>

#include "../micro/network.h"

namespace lit_shift::cpu {

class Team {
 public:
  static constexpr Index words(Index phases, Index workers) {
    return phases * (workers + 1) * kLineWords;
  }

  // A team of one.
  Team() = default;

  // `memory` starts on a cache line. Each worker gets a copy from `member`.
  Team(float* memory, Index phases, Index workers) : workers_(workers) {
    counters_ = new (memory) Counter[phases * (workers + 1)];
  }

  Team member(Index number) const {
    Team own = *this;
    own.number_ = number;
    return own;
  }

  Index workers() const { return workers_; }

  template <class Body>
  void phase(Index tasks, Body body) {
    if (workers_ == 1) {
      for (Index task = 0; task < tasks; ++task) body(task);
      return;
    }
    Index finished = 0;
    for (Index turn = 0; turn < workers_; ++turn) {
      const Index owner = (number_ + turn) % workers_;
      const Index first = tasks * owner / workers_, count = tasks * (owner + 1) / workers_ - first;
      std::atomic<Index>& taken = counters_[owner].value;
      for (Index i; taken.load(kRelaxed) < count && (i = taken.fetch_add(1, kRelaxed)) < count;)
        body(first + i), ++finished;
    }
    std::atomic<Index>& done = counters_[workers_].value;
    if (finished) done.fetch_add(finished, std::memory_order_release);
    for (Index spins = 0; done.load(std::memory_order_acquire) < tasks; ++spins) rest(spins);
    counters_ += workers_ + 1;
  }

 private:
  struct alignas(kLineWords * sizeof(float)) Counter {
    std::atomic<Index> value{0};
  };
  static constexpr auto kRelaxed = std::memory_order_relaxed;

  // After a while, the worker that is awaited may need this core.
  static void rest(Index spins) {
    if (spins > 2000) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
  }

  Counter* counters_ = nullptr;
  Index workers_ = 1, number_ = 0;
};

}  // namespace lit_shift::cpu
