// shifted_mid.h has the formula and the method.
#include "shifted_mid.h"

#include <cstring>

namespace lit_shift::cpu::nhwc {

MidPlan::MidPlan(const Block& block, bool for_backward)
    : shape(block.shape), inputs(shape.in / shape.groups), depth(shape.mid / shape.groups), folded(block.layer1),
      saved{block.saved_mid, shape.saved_mid_pitch()}, computes(!for_backward || !saved.data),
      forward(shape, computes ? 2 * shape.groups : 0, inputs, depth),
      backward(shape, for_backward ? 2 * shape.groups : 0, depth, inputs),
      bias(folded.bias.at(), folded.bias.at(shape.mid)) {
  const Grid grid = shape.grid;
  bias.resize(shape.mid + kernels().lanes);
  for (Index h = 0; h < grid.height; h += grid.stride)
    for (Index w = 0; w < grid.width; w += grid.stride) pixels.push_back(h * grid.width + w);
  for (Index first = 0; first < shape.mid; first += depth) {
    const Index offset = shape.shift.offsets[first], roll = floor_div(offset + grid.pixels() / 2, grid.pixels());
    const Index channel = floor_mod(first + roll, shape.mid), head = depth - channel % depth;
    Window& window = windows.emplace_back(Window{channel, offset - roll * grid.pixels(), {{channel, head, 0}}});
    if (head < depth) window.segments.push_back({(channel + head) % shape.mid, depth - head, head});
    reach = std::max(reach, std::abs(window.move));
  }
  parallel_each(shape.groups, [&](Index group) {
    Index slot = 2 * group;
    for (const Segment& segment : windows[group].segments) {
      const float* weight = folded.weight.at(segment.channel * inputs);
      if (computes) forward.set_forward(slot, weight, segment.channels, inputs);
      if (for_backward) backward.set_backward(slot, weight, segment.channels, inputs);
      ++slot;
    }
  });
}

ShiftedMid::ShiftedMid(const MidPlan& plan, ConstRows x, Prefetch& prefetch)
    : plan_(plan), x_(x), prefetch_(prefetch), inputs_(kChunkRows, plan.inputs),
      mid_(kChunkRows, plan.depth + kernels_.lanes - 1), picks_(kChunkRows) {}

void ShiftedMid::pick_rows(Index first) {
  const MidPlan::Window& window = plan_.windows[group_];
  const Index plane = plan_.shape.grid.pixels(), outputs = plan_.pixels.size();
  const Index before = floor_mod(window.channel - 1, plan_.shape.mid);
  const Index after = (window.channel + plan_.depth) % plan_.shape.mid;
  spills_.clear();
  for_samples(first, rows_, outputs, [&](Index n, Index row, Index count) {
    const Index* pixels = &plan_.pixels[row - n * outputs];
    for (Index i = 0, at = row - first; i < count; ++i, ++at) {
      Index pixel = pixels[i] + window.move;
      if (pixel < 0) pixel += plane, spills_.push_back({at, before, false});
      else if (pixel >= plane) pixel -= plane, spills_.push_back({at, after, true});
      picks_[at] = n * plane + pixel;
    }
  });
}

ConstRows ShiftedMid::get(Index group, Index first, Index rows) {
  group_ = group, rows_ = rows;
  pick_rows(first);
  MutableRows mid = mid_.at();
  if (plan_.saved.data) {
    const Index groups = plan_.shape.groups, total = plan_.shape.batch * plan_.shape.grid.out_pixels();
    const Index next = group + 1 < groups ? (group + 1) * total + first : first + rows;
    prefetch_.add_first(plan_.saved[next], std::min(rows, groups * total - next) * plan_.saved.pitch);
    mid = plan_.saved.at(group * total + first);
  }
  if (plan_.computes) compute(mid);
  return mid;
}

void ShiftedMid::compute(MutableRows mid) {
  const Index inputs = plan_.inputs, depth = plan_.depth;
  Index slot = 2 * group_;
  for (const MidPlan::Segment& segment : plan_.windows[group_].segments) {
    // In whole vectors: the next segment overwrites the excess, and the last one has room for it.
    kernels_.conv({.x = x_.at(0, first_input(segment.channel)), .weight = plan_.forward[slot++],
                   .c = mid.at(0, segment.column), .rows = rows_,
                   .columns = round_up(segment.channels, kernels_.lanes), .depth = inputs,
                   .epilogue = Epilogue::kRelu, .bias = &plan_.bias[segment.channel], .x_picks = picks_.data(),
                   .prefetch = &prefetch_});
  }
  for (const Spill& spill : spills_) {
    const float* x = x_[picks_[spill.row]] + first_input(spill.channel);
    const float* weight = plan_.folded.weight.at(spill.channel * inputs);
    float value = plan_.bias[spill.channel], *row = mid[spill.row];
    for (Index k = 0; k < inputs; ++k) value += weight[k] * x[k];
    std::memmove(row + !spill.at_end, row + spill.at_end, (depth - 1) * sizeof(float));
    row[spill.at_end ? depth - 1 : 0] = value < 0 ? 0 : value;
  }
}

void ShiftedMid::backward(MutableRows dx, float* dw, float* db) {
  const Index inputs = plan_.inputs, depth = plan_.depth;
  for (const Spill& spill : spills_) {
    float* row = mid_.at()[spill.row];
    const float grad = row[spill.at_end ? depth - 1 : 0];
    std::memmove(row + spill.at_end, row + !spill.at_end, (depth - 1) * sizeof(float));
    row[spill.at_end ? 0 : depth - 1] = 0;
    const Index pick = picks_[spill.row], column = first_input(spill.channel), at = spill.channel * inputs;
    db[spill.channel] += grad;
    for (Index k = 0; k < inputs; ++k) dw[at + k] += grad * x_[pick][column + k];
    for (Index k = 0; k < inputs; ++k) dx[pick][column + k] += grad * *plan_.folded.weight.at(at + k);
  }
  Index slot = 2 * group_;
  for (const MidPlan::Segment& segment : plan_.windows[group_].segments) {
    const ConstRows dmid = mid_.at(0, segment.column);
    const Index column = first_input(segment.channel);
    kernels_.column_sums(dmid, rows_, segment.channels, db + segment.channel);
    kernels_.conv({.x = dmid, .weight = plan_.backward[slot++], .c = dx.at(0, column), .rows = rows_,
                   .columns = inputs, .depth = segment.channels, .epilogue = Epilogue::kAdd,
                   .c_picks = picks_.data(), .prefetch = &prefetch_});
    kernels_.gather(x_.at(0, column), picks_.data(), rows_, inputs, inputs_.at());
    kernels_.outer_products({.a = dmid, .b = inputs_.at(), .c = {dw + segment.channel * inputs, inputs},
                             .rows = segment.channels, .columns = inputs, .depth = rows_, .prefetch = &prefetch_});
  }
}

}  // namespace lit_shift::cpu::nhwc
