#include "thread_pool.h"

#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include <unistd.h>

namespace lit_shift::deploy {

// Whoever is awake takes the next worker's turn, the caller included. So a call never waits for a
// thread that has yet to wake.
class ThreadPool::Helpers {
 public:
  explicit Helpers(Index count) {
    threads_.reserve(count);
    try {
      while (count--) threads_.emplace_back([this] { serve(); });
    } catch (const std::system_error& error) {
      stop();
      throw std::system_error(error.code(), "cannot start a thread");
    } catch (...) {
      stop();
      throw;
    }
  }

  ~Helpers() { stop(); }

  void run(Index workers, const std::function<void(Index)>& body) {
    std::unique_lock<std::mutex> lock(mutex_);
    body_ = &body, workers_ = workers, started_ = 0;
    wake_.notify_all();
    take_turns(lock);
    lock.unlock();
    // The workers end a network together, so this is brief.
    while (running_.load(std::memory_order_acquire)) std::this_thread::yield();
  }

 private:
  void take_turns(std::unique_lock<std::mutex>& lock) {
    while (started_ < workers_) {
      const Index worker = started_++;
      const auto& body = *body_;
      ++running_;
      lock.unlock();
      body(worker);
      --running_;
      lock.lock();
    }
  }

  void serve() {
    std::unique_lock<std::mutex> lock(mutex_);
    while (!stopping_) {
      if (started_ < workers_) take_turns(lock);
      else wake_.wait(lock);
    }
  }

  void stop() {
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  const std::function<void(Index)>* body_ = nullptr;
  Index workers_ = 0, started_ = 0;
  bool stopping_ = false;
  std::atomic<Index> running_{0};
  std::vector<std::thread> threads_;
};

ThreadPool::ThreadPool(Index threads)
    : threads_(threads), process_(getpid()), helpers_(threads > 1 ? new Helpers(threads - 1) : nullptr) {}

ThreadPool::~ThreadPool() {
  // A forked process would wait for ever for threads that it does not have.
  if (process_ != getpid()) static_cast<void>(helpers_.release());
}

ThreadPool::Lease::Lease(ThreadPool& pool)
    : pool_(pool.helpers_ && pool.process_ == getpid() && !pool.leased_.exchange(true) ? &pool : nullptr) {}

ThreadPool::Lease::~Lease() {
  if (pool_) pool_->leased_ = false;
}

void ThreadPool::Lease::run(const std::function<void(Index)>& body) const {
  if (pool_) pool_->helpers_->run(workers(), body);
  else body(0);
}

}  // namespace lit_shift::deploy
