// Keeps workspaces between calls: one for each call that has overlapped with others, up to kKept.
// It has no lock, which a fork could leave held.
#pragma once

#include <atomic>

#include "buffer.h"

namespace lit_shift::deploy {

class Workspaces {
 public:
  ~Workspaces() {
    for (auto& slot : slots_) delete slot.load();
  }

  std::unique_ptr<Buffer> take(std::uint64_t size) {
    std::unique_ptr<Buffer> found;
    for (auto& slot : slots_) {
      found.reset(slot.exchange(nullptr));
      if (found) break;
    }
    return found && found->size() >= size ? std::move(found) : std::make_unique<Buffer>(size);
  }

  void put_back(std::unique_ptr<Buffer> workspace) {
    for (auto& slot : slots_) {
      workspace.reset(slot.exchange(workspace.release()));
      if (!workspace) return;
    }
  }

 private:
  static constexpr int kKept = 64;
  std::atomic<Buffer*> slots_[kKept] = {};
};

}  // namespace lit_shift::deploy
