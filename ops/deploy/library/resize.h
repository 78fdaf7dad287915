// Scales RGB bytes to the very bytes that Pillow's `Image.resize` gives.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "index.h"

namespace lit_shift::deploy {

struct RgbView {
  const std::uint8_t* pixels;
  Index width, height, row_bytes;
};

// `weight` is a function of the distance in pixels, and zero beyond `support`. "nearest" has none.
struct Filter {
  std::string_view name;
  double (*weight)(double);
  double support;
};

// By Pillow's name, in lower case; null if there is none such.
const Filter* find_filter(std::string_view name);

// Along one axis, the input's [from, to) is scaled to `size` pixels, of which `count` are wanted,
// from `first` on. Pillow holds the ends as float32.
struct Axis {
  float from, to;
  Index size, first, count;
};

// Returns [y.count][x.count][3]. The pixels that are not wanted are not computed.
std::vector<std::uint8_t> resize(RgbView image, const Filter&, Axis x, Axis y);

}  // namespace lit_shift::deploy
