// Which input pixels a range of output pixels reads, where they are not consecutive in memory.
#pragma once

#include "layout.h"

namespace lit_shift::cpu {

class GatherPlan {
 public:
  // Output pixels [begin, end) read `offset` further on, round and round their own plane.
  static void circular(GatherPlan& out, Grid grid, Index offset, Index begin, Index end) {
    const Index pixels = grid.pixels();
    if (grid.stride == 1) grid = {1, pixels, 1};
    out.by_rows(grid, begin, end, [&](Index y, Index x, Index count) {
      for (Index from = y * grid.width + x + offset; count;) {
        while (from < 0) from += pixels;
        while (from >= pixels) from -= pixels;
        const Index inside = std::min(count, out.steps_in(pixels - from));
        out.add(from, inside, true);
        from += inside * grid.stride, count -= inside;
      }
    });
  }

  // They read (dy, dx) further on, and zero outside the plane.
  static void padded(GatherPlan& out, Grid grid, Index dy, Index dx, Index begin, Index end) {
    out.by_rows(grid, begin, end, [&](Index y, Index x, Index count) {
      y += dy, x += dx;
      if (y < 0 || y >= grid.height) return out.add(0, count, false);
      if (x < 0) out.add(0, 1, false), x += grid.stride, --count;
      const Index inside = std::clamp<Index>(out.steps_in(grid.width - x), 0, count);
      out.add(y * grid.width + x, inside, true);
      out.add(0, count - inside, false);
    });
  }

  void gather(const NetworkKernels& micro, Rows rows, float* dst, Index pitch) const {
    micro.gather(rows, segments_, count_, stride_, dst, pitch);
  }

 private:
  // Calls body(y, x, count) with the input position at which each output row's stretch starts.
  template <class Body>
  void by_rows(Grid grid, Index begin, Index end, Body body) {
    count_ = filled_ = 0, stride_ = grid.stride;
    const Index width = steps_in(grid.width);
    for (Index row = begin / width, column = begin % width; begin < end; ++row, column = 0) {
      const Index count = std::min(width - column, end - begin);
      body(row * stride_, column * stride_, count);
      begin += count;
    }
  }

  Index steps_in(Index length) const { return stride_ == 1 ? length : (length + 1) >> 1; }

  void add(Index from, Index count, bool reads) {
    for (Index done = 0; done < count; done += kLineWords) {
      const Index words = std::min(count - done, kLineWords);
      segments_[count_++] = {filled_ + done, from + done * stride_, reads ? words : 0};
    }
    filled_ += count;
  }

  GatherSegment segments_[kMaxTileLines * kLineWords];
  Index count_, filled_, stride_;
};

}  // namespace lit_shift::cpu
