// Scales RGB bytes to the very bytes that Pillow's `Image.resize` gives.
#pragma once

#include <cstdint>
#include <string_view>

#include "../micro/network.h"

namespace lit_shift::cpu {

// As a viewer shows an image with this EXIF orientation.
ImageView upright(ImageView stored, Index orientation);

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

// Writes [y.count][x.count][3]. The pixels that are not wanted are not computed.
void resize(ImageView, const Filter&, Axis x, Axis y, std::uint8_t* out);

}  // namespace lit_shift::cpu
