// The threads that help one call at a time. They sleep between calls.
#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "index.h"

namespace lit_shift::deploy {

class ThreadPool {
 public:
  // `threads` counts the caller's.
  explicit ThreadPool(Index threads);
  ~ThreadPool();

  // The right to use the pool. Nobody waits for it: a call that finds the pool busy, or finds itself in a
  // forked process, which has none of the threads, gets one worker, itself.
  class Lease {
   public:
    explicit Lease(ThreadPool&);
    Lease(const Lease&) = delete;
    ~Lease();

    Index workers() const { return pool_ ? pool_->threads_ : 1; }
    // Calls body(worker) once for each, and returns when all have. `body` must not throw.
    void run(const std::function<void(Index)>& body) const;

   private:
    ThreadPool* pool_;
  };

 private:
  class Helpers;

  const Index threads_, process_;
  std::unique_ptr<Helpers> helpers_;
  std::atomic<bool> leased_{false};
};

}  // namespace lit_shift::deploy
