// Places a program's maps in a workspace, for one shape of images.
#pragma once

#include <array>

#include "program.h"

namespace lit_shift::cuda::network {

struct Plane {
  Index height, width, halo;
  Index pixels() const { return height * width; }
  Index span() const { return pixels() + 2 * halo; }  // a sample's rows
};

class Layout {
 public:
  // Throws if the tables contradict each other. The constants' values are not read.
  Layout(const Program& program, const Images& images);

  Plane plane(const MapSpec& map) const;
  Index start(const MapSpec& map) const { return starts_[map.region]; }
  Index size() const { return starts_[kRegions]; }  // in elements

  const Program program;
  const Images images;

 private:
  void check(const Step& step) const;

  std::array<Index, kRegions + 1> starts_{};
};

}  // namespace lit_shift::cuda::network
