// The gradient of a block's two convolutions. With mid = relu(w1 x + b1), the first batch-norm folded in:
//   dz = `BnGradCoefficients` of dy and z
//   dw2 = sum over the pixels of dz shift(mid)'
//   dmid = the transposed shift of w2' dz, where mid > 0
//   dw1 = sum over the pixels of dmid x';  db1 = sum of dmid;  dx = the shortcut's gradient + w1' dmid
// `conv_bn_grads` then turns dw1 and db1 into the gradients of the real weight, gamma and beta.
//
// Layout. x, z, dy and dx are NCHW. dz, mid and dmid exist only in a thread's workspace; mid_tile.h has the
// layout of the last two. Each thread sums its own float64 dw1, db1 and dw2, the last one transposed.
//
// Tiling. A thread takes a few samples at a time through all tiles of mid. Each tile is computed again
// instead of loaded: that costs a sixth more arithmetic, and saves the memory and the traffic of the widest
// map. Tiles overlap at their edges; gradients are linear, so each adds its own share.
#include "branch_grad.h"

#include "first_conv.h"

namespace lit_shift::cpu {
namespace {

// What the threads share.
struct SharedState {
  const Block& block;
  const BlockGrads& grads;
  const std::vector<BnGradCoefficients>& norm;
  FoldedConvBn folded;
  MidTiles tiles;
  Index chunk;
};

// One thread's share. It goes group by group, and fetches a later group's memory meanwhile.
class Worker {
 public:
  Worker(const SharedState& shared, double* dw1, double* db1, double* dw2)
      : shared_(shared), dw1_(dw1), db1_(db1), dw2_(dw2),
        first_conv_(block_, shared.folded, shared.tiles, shared.chunk, prefetch_),
        dz_(shared.chunk * shape_.branch * pitch_of(pixels_)),
        dmid_(shared.chunk * shared.tiles.size) {}

  void run(Index first, Index samples) {
    first_ = first, samples_ = samples;
    started_.assign(shape_.groups, false);
    for (const MidTile& tile : shared_.tiles.all) {
      if (const Index group = tile.first / depth_; tile.first % depth_ == 0) {
        start_group(group);
        dz_rows_.fill(samples, rows_, [&](Index s, Index r) { return dz(s, group * rows_ + r); });
        look_ahead(group);
      }
      second_conv_grad(tile);
      for (const auto& segment : tile.segments) {
        start_group(first_conv_.first_input(segment) / inputs_);
        first_conv_.backward(segment, first, samples, dmid_.at(), shared_.grads.dx, dw1_, db1_);
      }
    }
  }

 private:
  float* dz(Index s, Index c) const { return dz_.at((c * shared_.chunk + s) * pitch_of(pixels_)); }

  // A group's second half reaches into the next group, so the one after that is due.
  void look_ahead(Index group) {
    const Index first = first_ + (group + 2) / shape_.groups * samples_;
    const Index due = (group + 2) % shape_.groups, size = inputs_ * shape_.grid.pixels();
    const float* dy = shared_.grads.dy;
    prefetch_.clear();
    for (Index n = first; n < std::min(first + samples_, shape_.batch); ++n) {
      prefetch_.add(block_.x + shape_.in_at(n, due * inputs_), size);
      prefetch_.add(block_.z + shape_.branch_at(n, due * rows_), rows_ * pixels_);
      prefetch_.add(dy + shape_.out_at(n, shape_.shortcut + due * rows_), rows_ * pixels_);
      if (!shape_.shortcut) continue;
      prefetch_.add(dy + shape_.out_at(n, due * inputs_), inputs_ * pixels_);
      prefetch_.add(shared_.grads.dx + shape_.in_at(n, due * inputs_), size);
    }
  }

  // Reads a group of dy before dx, which may be the same memory, is first added to: the branch's
  // part becomes dz, and the shortcut's part starts dx.
  void start_group(Index group) {
    if (started_[group]) return;
    started_[group] = true;
    for (Index s = 0, n = first_; s < samples_; ++s, ++n) {
      for (Index c = group * rows_; c < (group + 1) * rows_; ++c) {
        BnGradCoefficients norm = shared_.norm[c];
        if (block_.branch_scale) norm.dy_scale *= block_.branch_scale[n];
        kernels_.bn_grad(shared_.grads.dy + shape_.out_at(n, shape_.shortcut + c),
                         block_.z + shape_.branch_at(n, c), pixels_, norm, dz(s, c));
      }
      const float* dy = shared_.grads.dy + shape_.out_at(n, group * inputs_);
      float* dx = shared_.grads.dx + shape_.in_at(n, group * inputs_);
      if (shape_.grid.stride > 1) {
        for (Index k = 0; k < inputs_; ++k)
          kernels_.pool_grad(dy + k * pixels_, shape_.grid, dx + k * shape_.grid.pixels());
      } else if (dx != dy) {
        std::copy_n(dy, inputs_ * pixels_, dx);
      }
    }
  }

  // Adds to dw2, and leaves the tile's gradient, taken back through its ReLU, in dmid_.
  void second_conv_grad(const MidTile& tile) {
    const InputRows& mid = first_conv_.compute(tile, first_, samples_);
    const Index count = tile.rows.size(), size = shared_.tiles.size;
    kernels_.weight_grad({.a = mid[0], .b = dz_rows_[0], .a_rows = count, .b_rows = rows_,
                          .samples = samples_, .pixels = pixels_, .out = dw2_ + tile.first * rows_,
                          .prefetch = &prefetch_});

    const float* weight =
        block_.layer2.weight + tile.first / depth_ * rows_ * depth_ + tile.first % depth_;
    dmid_rows_.fill(samples_, count, [&](Index s, Index k) { return dmid_.at(s * size + tile.rows[k]); });
    for (Index s = 0; s < samples_; ++s) {
      for (const auto& range : tile.unwritten)
        std::fill(dmid_.at(s * size + range.begin), dmid_.at(s * size + range.end), 0.0f);
      kernels_.gemm({.weight = weight, .row_stride = 1, .depth_stride = depth_, .rows = count,
                     .depth = rows_, .pixels = pixels_, .src = dz_rows_[s], .dst = dmid_rows_[s],
                     .prefetch = &prefetch_, .relu_out = mid[s], .accumulate_row = tile.overlaps.data()});
    }
  }

  const SharedState& shared_;
  const Block& block_ = shared_.block;
  const BlockShape& shape_ = block_.shape;
  const MicroKernels& kernels_ = micro(shape_);
  // Channels in a group: of the input, the middle and the branch.
  const Index inputs_ = shape_.in / shape_.groups, depth_ = shape_.mid / shape_.groups,
              rows_ = shape_.branch / shape_.groups;
  const Index pixels_ = shape_.grid.out_pixels();
  double *dw1_, *db1_, *dw2_;
  Prefetch prefetch_;
  FirstConv first_conv_;
  Workspace<float> dz_, dmid_;
  InputRows dz_rows_;
  OutputRows dmid_rows_;
  Index first_ = 0, samples_ = 0;
  std::vector<bool> started_;
};

}  // namespace

void branch_grad(const Block& block, const BlockGrads& grads, const std::vector<BnGradCoefficients>& norm) {
  const BlockShape& shape = block.shape;
  const Index depth = shape.mid / shape.groups;
  // Half a group comes from one group of the first convolution, and keeps the working set in L2.
  const Index parts = depth % 2 ? 1 : 2;
  const SharedState shared{block, grads, norm, FoldedConvBn(block.layer1), MidTiles(shape, parts),
                           chunk_samples(depth, shape.grid.pixels())};
  ThreadSums dw1(shape.batch, shape.mid * block.layer1.depth), db1(shape.batch, shape.mid);
  ThreadSums dw2(shape.batch, shape.branch * depth);
  parallel(shape.batch, [&](Index worker, Index begin, Index end) {
    Worker pass(shared, dw1.of(worker), db1.of(worker), dw2.of(worker));
    for_chunks(begin, end, shared.chunk, [&](Index n, Index samples) { pass.run(n, samples); });
  });
  write_transposed(dw2.take(), depth, shape.branch / shape.groups, grads.layer2.weight);
  conv_bn_grads(block.layer1, dw1.take(), db1.take(), grads.layer1);
}

}  // namespace lit_shift::cpu
