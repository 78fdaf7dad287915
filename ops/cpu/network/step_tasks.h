// One step of a network on one sample, cut into tasks that depend only on earlier steps.
#pragma once

#include "layout.h"

namespace lit_shift::cpu {

// A worker's view of the workspace.
struct WorkerMemory {
  const float* image;
  float *sample, *scratch;
};

// A task is one group of the convolution, on one tile of pixels.
class StepTasks {
 public:
  StepTasks(const Program&, const Layout&, const Step&, Grid, WorkerMemory, Index workers);

  Index tasks() const { return tiles_ * step_.groups; }
  void run(Index task) const;

 private:
  struct Tile {
    Index begin, end;

    Index pixels() const { return end - begin; }
  };

  Rows source(const PackedConv& conv, Index pixel = 0) const {
    return {source_ + conv.row * pitch_ + pixel, pitch_, conv.depth};
  }
  void gemm(const PackedConv&, Rows, Index pixels, bool relu, float* dst) const;
  Index first_reader(Index pixel) const;
  void make_rows(const ChannelRun&, Tile, bool adjacent, float* mid) const;
  void stem(const ConvGroup&, Tile) const;
  void block(const ConvGroup&, Tile) const;
  void pool(Index group, Tile) const;
  void copy(const ConvGroup&, Tile) const;

  const Program& program_;
  const Step& step_;
  const Grid grid_;
  const float *source_, *shortcut_;
  float *target_, *mid_, *gathered_, *incoming_, *widened_;
  Index pitch_, out_pixels_, out_pitch_, mid_pitch_, lines_, tiles_;
  bool by_groups_;
};

}  // namespace lit_shift::cpu
