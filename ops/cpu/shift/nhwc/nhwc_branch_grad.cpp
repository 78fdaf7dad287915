// The gradient of a channels-last block's two convolutions; ../branch_grad.cpp has the formulas.
//
// Tiling. A thread owns whole samples, since address shift adds to rows of dx other than the chunk's own. It
// takes a span of them at a time, which is one chunk of several small samples, or one large sample in several
// chunks. Within a chunk it goes group by group, so that mid's gradient stays in cache.
//
// dx may be dy's memory. So a line of the map is "started", which makes its dz and begins its dx, before
// anything is added to it: a little ahead of the chunk, and at first at the span's end, to which shifts wrap.
//
// With fewer samples than threads, a thread owns some groups of a sample, and adds to a dx of its own.
#include "nhwc_branch_grad.h"

#include "shifted_mid.h"

namespace lit_shift::cpu::nhwc {
namespace {

// What the threads share.
struct SharedState {
  SharedState(const Block& block, const BlockGrads& grads, const std::vector<BnGradCoefficients>& norm)
      : block(block), grads(grads), plan(block, true), width(block.shape.branch / block.shape.groups),
        weights(block.shape, block.shape.groups, width, plan.depth) {
    for (const BnGradCoefficients& channel : norm) {
      dy_scale.push_back(channel.dy_scale), z_scale.push_back(channel.z_scale);
      mean.push_back(channel.mean), offset.push_back(channel.offset);
    }
    parallel_each(block.shape.groups, [&](Index group) {
      weights.set_backward(group, block.layer2.weight + group * width * plan.depth, width, plan.depth);
    });
  }

  BnGradColumns norm(Index c) const { return {&dy_scale[c], &z_scale[c], &mean[c], &offset[c]}; }

  const Block& block;
  const BlockGrads& grads;
  const MidPlan plan;
  const Index width;  // channels in a group of the branch
  PackedWeights weights;
  std::vector<float> dy_scale, z_scale, mean, offset;
};

// Begins a line of a sample's dx with the shortcut's gradient.
void start_dx(const BlockShape& shape, const BlockGrads& grads, Index n, Index h) {
  const Grid grid = shape.grid;
  const ConstRows dy{grads.dy, shape.shortcut + shape.branch};
  const MutableRows dx{grads.dx, shape.in};
  if (grid.stride > 1) {
    kernels().pool_grad(dy.at(n * grid.out_pixels()), grid, h, shape.in, dx.at(n * grid.pixels()));
  } else if (dx.data != dy.data) {
    for (Index w = 0, row = n * grid.pixels() + h * grid.width; w < grid.width; ++w, ++row)
      std::copy_n(dy[row], shape.in, dx[row]);
  }
}

// The groups that a worker takes, and where their share of the batch's dx goes.
struct Part {
  Index first_group, end_group;
  float* dx;
};

class Worker {
 public:
  Worker(const SharedState& shared, Part part, double* dw1, double* db1, double* dw2)
      : shared_(shared), part_(part), dw1_(shape_.mid * shared.plan.inputs, dw1, PartialSums::kGemmRows),
        db1_(shape_.mid, db1), dw2_(shape_.branch * depth_, dw2, PartialSums::kGemmRows) {}

  void run(Index begin, Index end) {
    for_chunks(begin, end, span_, [&](Index n, Index samples) { run_span(n, samples, end); });
  }

 private:
  void run_span(Index first_sample, Index samples, Index end_sample) {
    const Index count = samples * pixels_, lines = samples * grid_.height, reach = shared_.plan.reach;
    const Index tail = lines - std::min(lines, ceil_div(reach, grid_.width));
    first_sample_ = first_sample;
    for (Index line = tail; line < lines; ++line) start_line(line);
    Index line = 0;
    const Index chunk = std::min(round_up(ceil_div(count, ceil_div(count, kChunkRows)), 4), kChunkRows);
    for_chunks(0, count, chunk, [&](Index first, Index rows) {
      // Only a span of one sample has a further chunk.
      const Index next = first + rows, due = next < count ? (shared_.plan.pixels[next] + reach) / grid_.width : lines;
      for (; line <= due && line < tail; ++line) start_line(line);
      look_ahead(next < count ? line : lines, rows, end_sample);
      for (Index group = part_.first_group; group < part_.end_group; ++group) run_group(group, first, rows);
      dw1_.count(rows), db1_.count(rows), dw2_.count(rows);
    });
  }

  // Lines are those of the input, counted from the span's start.
  void start_line(Index line) {
    const Index n = first_sample_ + line / grid_.height, h = line % grid_.height, width = shared_.width;
    if (h % grid_.stride == 0) {
      const Index row = n * pixels_ + h / grid_.stride * grid_.out_width();
      for (Index group = part_.first_group, c = group * width; group < part_.end_group; ++group, c += width)
        kernels_.bn_grad(dy_.at(row, shape_.shortcut + c), branch_of(block_).at(row, c), grid_.out_width(), width,
                         shared_.norm(c), branch_scale_of(block_, n), dz(group, row - first_sample_ * pixels_));
    }
    if (dx_.data == shared_.grads.dx) start_dx(shape_, shared_.grads, n, h);
    else std::fill_n(dx_[(n * grid_.height + h) * grid_.width], grid_.width * shape_.in, 0.0f);
  }

  // Fetches a chunk's worth of each map, from this line on, during the present chunk's GEMMs.
  void look_ahead(Index line, Index rows, Index end_sample) {
    const Index input = (first_sample_ * grid_.height + line) * grid_.width;
    const Index inputs = rows * grid_.stride * grid_.stride;
    const Index output = (first_sample_ + line / grid_.height) * pixels_ +
                         ceil_div(line % grid_.height, grid_.stride) * grid_.out_width();
    prefetch_.clear();
    prefetch_rows(prefetch_, input_of(block_), input, inputs, end_sample * grid_.pixels());
    if (shape_.shortcut) prefetch_rows(prefetch_, dx_, input, inputs, end_sample * grid_.pixels());
    prefetch_rows(prefetch_, branch_of(block_), output, rows, end_sample * pixels_);
    prefetch_rows(prefetch_, dy_, output, rows, end_sample * pixels_);
    const MidPlan& plan = shared_.plan;
    const Index macs = rows * shape_.mid * ((2 + plan.computes) * plan.inputs + 2 * shared_.width);
    prefetch_.spread_over(macs / kernels_.step_macs, plan.saved_size(rows));
  }

  void run_group(Index group, Index first, Index rows) {
    const Index width = shared_.width;
    const ConstRows mid = mid_.get(group, first_sample_ * pixels_ + first, rows), grad = dz(group, first);
    kernels_.outer_products({.a = grad, .b = mid, .c = {dw2_.at(group * width * depth_), depth_}, .rows = width,
                             .columns = depth_, .depth = rows, .prefetch = &prefetch_});
    // This may overwrite mid.
    kernels_.conv({.x = grad, .weight = shared_.weights[group], .c = mid_.grad(), .rows = rows, .columns = depth_,
                   .depth = width, .epilogue = Epilogue::kReluGrad, .relu_out = mid, .prefetch = &prefetch_});
    mid_.backward(dx_, dw1_.at(), db1_.at());
  }

  MutableRows dz(Index group, Index row) const { return dz_.at(group * span_ * pixels_ + row); }

  const SharedState& shared_;
  const Part part_;
  const Block& block_ = shared_.block;
  const BlockShape& shape_ = block_.shape;
  const NhwcKernels& kernels_ = kernels(shape_);
  const Grid grid_ = shape_.grid;
  const Index depth_ = shared_.plan.depth, pixels_ = grid_.out_pixels();
  const Index span_ = std::max<Index>(kChunkRows / pixels_, 1);  // samples
  const ConstRows dy_{shared_.grads.dy, shape_.shortcut + shape_.branch};
  const MutableRows dx_{part_.dx, shape_.in};
  PartialSums dw1_, db1_, dw2_;
  Prefetch prefetch_;
  ShiftedMid mid_{shared_.plan, input_of(block_), prefetch_};
  const Matrix dz_{shape_.groups * span_ * pixels_, shared_.width};
  Index first_sample_ = 0;
};

}  // namespace

void branch_grad(const Block& block, const BlockGrads& grads, const std::vector<BnGradCoefficients>& norm) {
  const BlockShape& shape = block.shape;
  const SharedState shared(block, grads, norm);
  // A further worker has its own sums of the weights' gradients, which a few pixels do not repay.
  const Index most = shape.grid.out_pixels() < kChunkRows ? 1 : shape.groups;
  const Index parts = std::clamp<Index>(thread_count() / shape.batch, 1, most), tasks = shape.batch * parts;
  const Index size = shape.in_at(shape.batch, 0), line = shape.grid.width * shape.in;
  const Workspace<float> shares(parts > 1 ? parts * size : 0);
  ThreadSums dw1(tasks, shape.mid * block.layer1.depth), db1(tasks, shape.mid);
  ThreadSums dw2(tasks, shape.branch * block.layer2.depth);
  parallel(tasks, [&](Index worker, Index begin, Index end) {  // with parts, one task each
    const Index at = begin % parts;
    const Part part{shape.groups * at / parts, shape.groups * (at + 1) / parts,
                    parts > 1 ? shares.at(at * size) : grads.dx};
    Worker(shared, part, dw1.of(worker), db1.of(worker), dw2.of(worker)).run(begin / parts, ceil_div(end, parts));
  });
  parallel_each(parts > 1 ? shape.batch * shape.grid.height : 0, [&](Index number) {
    start_dx(shape, grads, number / shape.grid.height, number % shape.grid.height);
    for (Index part = 0; part < parts; ++part)
      for (Index i = number * line; i < (number + 1) * line; ++i) grads.dx[i] += *shares.at(part * size + i);
  });
  const std::vector<double> sums = dw2.take();
  std::copy(sums.begin(), sums.end(), grads.layer2.weight);
  conv_bn_grads(block.layer1, dw1.take(), db1.take(), grads.layer1);
}

}  // namespace lit_shift::cpu::nhwc
