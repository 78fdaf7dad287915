// The gradient of a block's two convolutions, window by window.
//
// Each window is computed again instead of loaded: that costs a sixth more arithmetic, and saves
// the memory and the traffic of the widest map. Windows overlap at their edges; gradients are
// linear, so each adds its own share.
#include "branch_grad.h"

#include "middle.h"

namespace lit_shift::cpu {
namespace {

// What the threads share.
struct Sweep {
  const Block& block;
  const BlockGrads& grads;
  const std::vector<NormGrad>& norm;
  Folded folded;
  Windows windows;
  Index chunk;
};

// One thread's share. It goes group by group, and fetches a later group's memory meanwhile.
class Worker {
 public:
  Worker(const Sweep& sweep, double* dw1, double* db1, double* dw2)
      : sweep_(sweep), dw1_(dw1), db1_(db1), dw2_(dw2),
        middle_(block_, sweep.folded, sweep.windows, sweep.chunk, prefetch_),
        dz_(sweep.chunk * shape_.branch * pitch_of(pixels_)),
        da_(sweep.chunk * sweep.windows.size) {}

  void run(Index first, Index samples) {
    first_ = first, samples_ = samples;
    started_.assign(shape_.groups, false);
    for (const Window& window : sweep_.windows.all) {
      if (const Index group = window.first / depth_; window.first % depth_ == 0) {
        start(group);
        dz_rows_.fill(samples, rows_, [&](Index s, Index r) { return dz(s, group * rows_ + r); });
        look_ahead(group);
      }
      second_conv(window);
      for (const auto& piece : window.pieces) {
        start(middle_.first_input(piece) / inputs_);
        middle_.backward(piece, first, samples, da_.at(), sweep_.grads.dx, dw1_, db1_);
      }
    }
  }

 private:
  float* dz(Index s, Index c) const { return dz_.at((c * sweep_.chunk + s) * pitch_of(pixels_)); }

  // A group's second half reaches into the next group, so the one after that is due.
  void look_ahead(Index group) {
    const Index first = first_ + (group + 2) / shape_.groups * samples_;
    const Index due = (group + 2) % shape_.groups, size = inputs_ * shape_.grid.pixels();
    const float* dy = sweep_.grads.dy;
    prefetch_.clear();
    for (Index n = first; n < std::min(first + samples_, shape_.batch); ++n) {
      prefetch_.add(block_.x + shape_.in_at(n, due * inputs_), size);
      prefetch_.add(block_.z + shape_.branch_at(n, due * rows_), rows_ * pixels_);
      prefetch_.add(dy + shape_.out_at(n, shape_.shortcut + due * rows_), rows_ * pixels_);
      if (!shape_.shortcut) continue;
      prefetch_.add(dy + shape_.out_at(n, due * inputs_), inputs_ * pixels_);
      prefetch_.add(sweep_.grads.dx + shape_.in_at(n, due * inputs_), size);
    }
  }

  // Reads a group of dy before dx, which may be the same memory, is first added to: the branch's
  // part becomes dz, and the shortcut's part starts dx.
  void start(Index group) {
    if (started_[group]) return;
    started_[group] = true;
    for (Index s = 0, n = first_; s < samples_; ++s, ++n) {
      for (Index c = group * rows_; c < (group + 1) * rows_; ++c) {
        NormGrad norm = sweep_.norm[c];
        if (block_.keep) norm.slope *= block_.keep[n];
        kernels_.norm_grad(sweep_.grads.dy + shape_.out_at(n, shape_.shortcut + c),
                           block_.z + shape_.branch_at(n, c), pixels_, norm, dz(s, c));
      }
      const float* dy = sweep_.grads.dy + shape_.out_at(n, group * inputs_);
      float* dx = sweep_.grads.dx + shape_.in_at(n, group * inputs_);
      if (shape_.grid.stride > 1) {
        for (Index k = 0; k < inputs_; ++k)
          kernels_.pool_grad(dy + k * pixels_, shape_.grid, dx + k * shape_.grid.pixels());
      } else if (dx != dy) {
        std::copy_n(dy, inputs_ * pixels_, dx);
      }
    }
  }

  // Leaves in da_ the gradient of the window, behind its ReLU.
  void second_conv(const Window& window) {
    const Sources& a = middle_.compute(window, first_, samples_);
    const Index count = window.rows.size(), size = sweep_.windows.size;
    kernels_.correlate(
        {a[0], dz_rows_[0], count, rows_, samples_, pixels_, dw2_ + window.first * rows_, &prefetch_});

    const float* weight =
        block_.second.weight + window.first / depth_ * rows_ * depth_ + window.first % depth_;
    da_rows_.fill(samples_, count, [&](Index s, Index k) { return da_.at(s * size + window.rows[k]); });
    for (Index s = 0; s < samples_; ++s) {
      for (const auto& range : window.unwritten)
        std::fill(da_.at(s * size + range.begin), da_.at(s * size + range.end), 0.0f);
      Product job{weight, 1, depth_, count, rows_, pixels_, dz_rows_[s], da_rows_[s], &prefetch_};
      job.gate = a[s];
      job.add_row = window.overlaps.data();
      kernels_.multiply(job);
    }
  }

  const Micro& kernels_ = micro();
  const Sweep& sweep_;
  const Block& block_ = sweep_.block;
  const BlockShape& shape_ = block_.shape;
  // Channels in a group: of the input, the middle and the branch.
  const Index inputs_ = shape_.in / shape_.groups, depth_ = shape_.mid / shape_.groups,
              rows_ = shape_.branch / shape_.groups;
  const Index pixels_ = shape_.grid.out_pixels();
  double *dw1_, *db1_, *dw2_;
  Prefetch prefetch_;
  Middle middle_;
  Scratch<float> dz_, da_;
  Sources dz_rows_;
  Targets da_rows_;
  Index first_ = 0, samples_ = 0;
  std::vector<bool> started_;
};

}  // namespace

void branch_grad(const Block& block, const BlockGrads& grads, const std::vector<NormGrad>& norm) {
  const BlockShape& shape = block.shape;
  const Index depth = shape.mid / shape.groups;
  // Half a group comes from one group of the first convolution, and keeps the working set in L2.
  const Index parts = depth % 2 ? 1 : 2;
  const Sweep sweep{block, grads, norm, Folded(block.first), Windows(shape, parts),
                    chunk_samples(depth, shape.grid.pixels())};
  Totals dw1(shape.batch, shape.mid * block.first.depth), db1(shape.batch, shape.mid);
  Totals dw2(shape.batch, shape.branch * depth);
  parallel(shape.batch, [&](Index worker, Index begin, Index end) {
    Worker pass(sweep, dw1.of(worker), db1.of(worker), dw2.of(worker));
    for_chunks(begin, end, sweep.chunk, [&](Index n, Index samples) { pass.run(n, samples); });
  });
  write_transposed(dw2.take(), depth, shape.branch / shape.groups, grads.second.weight);
  unfold_grads(block.first, dw1.take(), db1.take(), grads.first);
}

}  // namespace lit_shift::cpu
