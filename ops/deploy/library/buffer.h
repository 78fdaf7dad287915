// Memory for weights and workspaces.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

#include "index.h"

namespace lit_shift::deploy {

// Zeros that start on a cache line. They come from calloc, so pages that are never written cost nothing.
class Buffer {
 public:
  static constexpr std::size_t kLine = 64;

  explicit Buffer(std::uint64_t size)
      : block_(size < SIZE_MAX / 2 ? std::calloc(size + kLine, 1) : nullptr), size_(size) {
    if (!block_) throw std::bad_alloc();
  }

  std::size_t size() const { return size_; }

  template <class T>
  T* as() const {
    const auto address = reinterpret_cast<std::uintptr_t>(block_.get());
    return reinterpret_cast<T*>(static_cast<char*>(block_.get()) + (kLine - address % kLine));
  }

 private:
  struct Free {
    void operator()(void* block) const { std::free(block); }
  };
  std::unique_ptr<void, Free> block_;
  std::size_t size_;
};

}  // namespace lit_shift::deploy
